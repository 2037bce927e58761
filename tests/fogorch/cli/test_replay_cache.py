from tests.support.serving import colour_classifier, write_video
from tests.support.users import User


def test_videos_are_played_through_the_cache(tmp_path):
    user, model = User(tmp_path), ("--model", "m.onnx")
    (tmp_path / "m.onnx").write_bytes(colour_classifier())
    write_video(tmp_path / "a #1%.mp4", ["red"] * 20 + ["blue"] * 20)
    write_video(tmp_path / "b.mp4", ["red"])
    found = user.ask("replay", "cache", "a #1%.mp4", "b.mp4", *model)
    assert (found["frames"], found["agreement"], 0.7 < found["hit_rate"] <= 38 / 41) == (41, 1, True)
    assert (found["videos"][1]["agreement"], found["median_delay_s"] < found["mean_delay_s"]) == (None, True)
    assert "0.0%" in user.run("replay", "cache", "b.mp4", *model).stdout
    assert "no video" in user.error("replay", "cache", "b.mp4", "m.onnx", *model, status=2)
