from launcher.records.folder import RunFolder
from launcher.records.record import Record
from launcher.reports.display import Display


def test_printed_line_says_which_step_its_loss_is_from(tmp_path, capsys):
    record = {"state": "running", "step": 17, "logged_step": 10, "metrics": {"loss": 2.5}}
    record |= {"first_step": 0, "last_step": 20, "parameters": 1}
    record |= {"compute_dtype": "float32", "master_dtype": "float32"}
    Display({}).show(RunFolder(tmp_path), Record(**record), over=False)
    assert capsys.readouterr().out.endswith("step 17/20, loss 2.500 at step 10\n")


def test_line_has_the_monitored_metric(tmp_path, capsys):
    record = {"state": "running", "step": 20, "metrics": {"loss": 2.5}, "monitor": "eval_f1"}
    record |= {"first_step": 0, "last_step": 20, "parameters": 1}
    record |= {"compute_dtype": "float32", "master_dtype": "float32"}
    record["metrics"] |= {"eval_loss": 3.0, "eval_f1": 0.75}
    Display({}).show(RunFolder(tmp_path), Record(**record), over=False)
    assert capsys.readouterr().out.endswith("step 20/20, loss 2.500, eval_f1 0.7500\n")
