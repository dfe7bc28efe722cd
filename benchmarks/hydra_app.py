"""The job of `studies.py` as a plain Hydra application, for Hydra's own launcher and sweeper."""

import hydra
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig

_DEFAULTS = {"seed": 0, "recipe": {"seconds": 0.0}, "train": {"steps": 1}}
ConfigStore.instance().store("job", _DEFAULTS)


@hydra.main(config_name="job", version_base="1.3")
def main(config: DictConfig) -> float:
    import torch

    from benchmarks.peers import plain
    from benchmarks.workloads import WaitingMLP

    torch.manual_seed(config.seed)
    recipe = WaitingMLP(config.recipe.seconds)
    recipe.prepare()
    plain(recipe, config.train.steps, "32", "cpu")
    return 0.0


if __name__ == "__main__":
    main()
