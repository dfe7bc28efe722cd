_target_: pinned.Normed
