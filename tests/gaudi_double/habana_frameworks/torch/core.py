from habana_frameworks import record

record("import core")


def mark_step():
    record("mark_step")
