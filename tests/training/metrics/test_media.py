"""Texts and images that a recipe logs."""

from PIL import Image

from tests.training.evaluation.test_evaluator import SEVERAL


def test_texts_and_images_reach_the_folder_the_report_and_the_logger_once(cli):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    several = ["hardware.devices=2", "train.micro_batch_size=2", "logger=tensorboard"]
    run = cli.train("run", *SEVERAL, "train.epochs=2", *several)
    texts = [path.read_text() for path in sorted(run.path.glob("media/*where/*.txt"))]
    assert texts == [f"<{step}/8 in {(step - 1) // 4}>" for step in range(1, 9)]
    with Image.open(run.path / "media/few%2Fbar/step-000008.png") as image:
        assert [image.getpixel((x, 1)) for x in (0, 5)] == [(0, 0, 0), (255, 255, 255)]
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [event.step for event in events.Images("all/bar")] == [8]
    assert len(events.Tensors("../where/text_summary")) == 8
    cli("report", "run").expect(0)
    page = (run.path / "report.html").read_text()
    assert "&lt;8/8 in 1&gt;" in page and page.count('<img src="data:image/png') == 2
