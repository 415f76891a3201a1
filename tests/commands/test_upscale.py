import io
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import tifffile
from picture_files import png_bytes, save, smooth
from PIL import Image


@pytest.fixture
def upscale(himamba, trivial_weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: himamba("upscale", *arguments, "-m", trivial_weights, "--backend", "reference")


@pytest.fixture
def files(tmp_path):
    return lambda: sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*") if path.is_file())


@pytest.fixture
def photo(tmp_path):
    return save(tmp_path / "a.png")


@pytest.mark.parametrize(
    "arguments, name, size",
    [
        ([], "a_x4.png", (128, 96)),
        (["-s", "1.5"], "a_x1.5.png", (48, 36)),
        (["-s", "1"], "a_x1.png", (32, 24)),
        (["-s", "8"], "a_x8.png", (256, 192)),
        (["--width", "100"], "a_100x75.png", (100, 75)),
        (["--height", "50"], "a_67x50.png", (67, 50)),
        (["--width", "50", "--height", "60"], "a_50x60.png", (50, 60)),
        (["--format", "JPG"], "a_x4.jpg", (128, 96)),
        (["-o", "new/b.webp"], "new/b.webp", (128, 96)),
        (["-o", "new"], "new/a_x4.png", (128, 96)),
        (["-o", "v1.0/"], "v1.0/a_x4.png", (128, 96)),
    ],
)
def test_names_sizes_and_the_closing_line(upscale, photo, files, arguments, name, size):
    result = upscale("a.png", *arguments, "--device", "cpu")
    assert (result.status, result.err, files()) == (0, "", ["a.png", name])
    assert Image.open(name).size == size
    assert result.out.startswith(f"{name}: {size[0]}x{size[1]}, ") and result.out.endswith(" s on cpu\n")


@pytest.mark.parametrize(
    "arguments",
    [
        ["-s", "0"],
        ["-s", "nan"],
        ["-s", "2", "--width", "9"],
        ["--quality", "101"],
        ["--format", "doc"],
        ["--depth", "7"],
        ["-o", "b.doc"],
        ["-o", "b.png", "--format", "jpg"],
        ["a.png", "-o", "b.png"],
        ["-o", "-", "--compare"],
        [""],
    ],
    ids=" ".join,
)
def test_wrong_usage(upscale, photo, files, arguments):
    result = upscale("a.png", *arguments)
    assert (result.status, result.err.count("\n"), files()) == (2, 1, ["a.png"])


def test_the_format_is_known_by_content(upscale, tmp_path, files):
    save(tmp_path / "in/really-png.jpg", format="PNG")
    save(tmp_path / "in/bare", format="TGA")
    save(tmp_path / "in/LOUD.JPEG")
    assert upscale("in", "-o", "out").status == 0
    assert files()[3:] == ["out/LOUD_x4.JPEG", "out/bare_x4.tga", "out/really-png_x4.png"]


def test_a_tree_is_mirrored_and_strays_do_not_stop_it(upscale, tmp_path, files):
    names = ["a.png", "deep/er/[red]日本 {x}.jpg", "deep/b[0].tif", os.fsdecode(b"caf\xe9.png")]
    for name in names:
        save(tmp_path / "in" / name)
    for name, content in {
        "notes.txt": b"hi",
        "broken.jpg": b"\xff\xd8\xff",
        "._a.png": b"x",
        "r.NEF": b"II*\0",
    }.items():
        (tmp_path / "in" / name).write_bytes(content)
    (tmp_path / "in/deep/loop").symlink_to(tmp_path / "in")
    result = upscale("in", "-r", "-o", "out")
    assert result.status == 1
    assert [name for name in files() if name.startswith("out")] == sorted(
        f"out/{n.replace('.', '_x4.')}" for n in names
    )
    assert "[red]日本 {x}_x4.jpg" in result.out and "in/broken.jpg: this JPEG file is cut off" in result.err
    assert result.err.endswith("2 skipped as not pictures, 1 failed\n")


def test_a_second_run_does_nothing(upscale, photo, tmp_path, files):
    save(tmp_path / "theirs_x4.jpg")
    upscale(".")
    (tmp_path / "copy.png").write_bytes((tmp_path / "a_x4.png").read_bytes())
    before = {name: os.stat(name).st_mtime_ns for name in files()}
    assert "theirs_x4_x4.jpg" in before
    for arguments in (["."], files()):
        result = upscale(*arguments)
        assert (result.status, result.err) == (0, "2 done already, 3 skipped as earlier outputs\n")
    assert {name: os.stat(name).st_mtime_ns for name in files()} == before
    assert upscale("a_x4.png", "-s", "2").status == 0 and Image.open("a_x4_x2.png").size == (256, 192)


@pytest.mark.parametrize("format", ["png", "jpg", "webp", "tif", "avif", "heic", "gif", "bmp", "tga", "jxl"])
def test_a_stamp_holds_no_path(upscale, tmp_path, format):
    save(tmp_path / "secret/private.png")
    upscale("secret", "--format", format, "--strip")
    (tmp_path / "secret").rename("moved")
    assert upscale("moved", "--format", format, "--strip").err == "1 done already, 1 skipped as earlier outputs\n"
    assert b"private" not in (tmp_path / f"moved/private_x4.{format}").read_bytes()


@pytest.mark.parametrize("change", ["from another input", "with other settings", "exists already;"])
def test_another_output_is_kept_unless_told(upscale, photo, tmp_path, change):
    upscale("a.png")
    arguments = ["--wrap"] if "settings" in change else []
    if not arguments:
        save(photo if "input" in change else tmp_path / "a_x4.png", smooth(seed=1))
    before = (tmp_path / "a_x4.png").read_bytes()
    result = upscale("a.png", *arguments)
    assert result.status == 1 and change in result.err and "--overwrite" in result.err
    assert (tmp_path / "a_x4.png").read_bytes() == before
    assert upscale("a.png", *arguments, "--overwrite").status == 0
    assert (tmp_path / "a_x4.png").read_bytes() != before


def test_an_input_is_never_overwritten(upscale, photo, tmp_path):
    other = save(tmp_path / "a_x4.png", smooth(seed=1))
    before = photo.read_bytes(), other.read_bytes()
    os.link(photo, "link.png")
    for name in ("a.png", "link.png"):
        assert "never overwritten" in upscale("a.png", "-o", name, "--overwrite").err
    assert upscale(".", "--overwrite").status == 0
    assert (photo.read_bytes(), other.read_bytes()) == before and Image.open("a_x4_2.png").size == (128, 96)


def test_inputs_that_would_share_a_name_are_all_kept_under_lasting_names(upscale, tmp_path):
    for name, width in (("in/a.png", 10), ("in/a.tif", 11)):
        save(tmp_path / name, smooth(8, width))
    upscale("in", "--format", "webp", "-o", "out")
    save(tmp_path / "in/A.bmp", smooth(8, 12))
    assert "2 done already" in upscale("in", "--format", "webp", "-o", "out").err
    widths = {path.name: Image.open(path).width for path in (tmp_path / "out").iterdir()}
    assert widths == {"a_x4.webp": 40, "a_x4_2.webp": 44, "A_x4_3.webp": 48}


@pytest.mark.parametrize(
    "name, arguments, words",
    [
        ("soft.png", ["--format", "jpg"], "JPEG cannot hold partial transparency; use --format png"),
        ("soft.png", ["--format", "gif"], "GIF cannot hold partial transparency"),
        ("hard.png", ["--format", "jpg"], "JPEG cannot hold transparency"),
        ("moving.gif", ["--format", "bmp"], "BMP cannot hold 2 frames; use --format png or webp"),
        ("pages.tif", ["--format", "png"], "PNG cannot hold 2 pages; use --format tif"),
        ("deep.png", ["--format", "jpg"], "JPEG cannot hold 16 bits a channel; use --format png or tif, or --depth 8"),
        (
            "a.png",
            ["--format", "webp", "--width", "16384"],
            "WebP cannot hold a side of 16,384 pixels; use --format png",
        ),
        ("a.png", ["--format", "webp", "--quality", "90", "-s", "500"], "WebP cannot hold 192 megapixels"),
        ("a.png", ["--max-gigapixels", "0.00001"], "raise --max-gigapixels"),
        ("a.png", ["-o", "a.png/b.png"], "cannot write there"),
        ("a.png", ["-o", "x" * 300 + ".png"], "too long"),
        ("huge.png", ["-s", "1"], "40 gigapixels"),
        ("empty.png", [], "empty"),
        ("text.txt", [], "not a picture"),
        ("missing.png", [], "No such file"),
    ],
)
def test_a_refusal_is_one_line_and_leaves_nothing(upscale, photo, tmp_path, files, name, arguments, words):
    save(tmp_path / "soft.png", smooth(channels=4))
    save(tmp_path / "hard.png", transparency=tuple(smooth()[0, 0].tolist()))
    for several in ("moving.gif", "pages.tif"):
        save(tmp_path / several, save_all=True, append_images=[Image.new("RGB", (32, 24))])
    contents = {
        "deep.png": png_bytes(smooth(dtype=np.uint16)),
        "huge.png": png_bytes(smooth(), size=(200_000, 200_000)),
    }
    for other, content in (contents | {"empty.png": b"", "text.txt": b"hello"}).items():
        (tmp_path / other).write_bytes(content)
    before = files()
    result = upscale(name, *arguments)
    assert (result.status, result.out, result.err.count("\n"), files()) == (1, "", 1, before)
    assert words in result.err


def test_alpha_that_hides_nothing_may_go_to_jpeg(upscale, tmp_path):
    save(tmp_path / "a.png", np.dstack([smooth(), np.full((24, 32), 255, np.uint8)]))
    assert upscale("a.png", "-o", "a.jpg").status == 0 and Image.open("a.jpg").mode == "RGB"


def test_wrap_takes_its_neighbours_from_the_far_side(upscale, tmp_path):
    save(tmp_path / "a.png")
    save(tmp_path / "b.png", np.roll(smooth(), (5, 7), (0, 1)))
    upscale("a.png", "b.png", "--wrap")
    rolled = np.roll(np.asarray(Image.open("a_x4.png")).astype(int), (20, 28), (0, 1))
    assert np.abs(rolled - np.asarray(Image.open("b_x4.png"))).max() <= 1


def test_pictures_of_all_kinds_come_out_of_a_batch_as_they_do_alone(upscale, tmp_path):
    for number in range(8):
        array = smooth(5 + number, 9, 1 + number % 4, np.uint8 if number < 4 else np.uint16, number)
        (tmp_path / f"{number}.png").write_bytes(png_bytes(array))
    upscale(".", "-o", "together")
    for number in range(8):
        upscale(f"{number}.png", "-o", "alone")
        assert (tmp_path / f"alone/{number}_x4.png").read_bytes() == (
            tmp_path / f"together/{number}_x4.png"
        ).read_bytes()


def test_a_full_disk_fails_one_file_and_leaves_no_part(upscale, tmp_path, files, monkeypatch):
    from himamba_cli.pictures.codecs import png

    def write(file, output):
        file.write(output.rows.take(1).tobytes())
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(png, "write", write)
    save(tmp_path / "a.png", smooth(300, 300))
    save(tmp_path / "b.jpg")
    result = upscale(".", "--tile", "32")
    assert (result.status, files()) == (1, ["a.png", "b.jpg", "b_x4.jpg"])
    assert "a_x4.png: cannot write this PNG file (No space left on device)" in result.err


def test_standard_input_and_output(trivial_weights, photo, files, monkeypatch, capsysbinary):
    from himamba_cli.commands.app import run

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(photo.read_bytes())))
    assert run(["upscale", "-", "--format", "tif", "-m", str(trivial_weights), "--backend", "reference"]) == 0
    out, err = capsysbinary.readouterr()
    image = Image.open(io.BytesIO(out))
    assert (image.format, image.size, files()) == ("TIFF", (128, 96), ["a.png"])
    assert err.startswith(b"standard output: 128x96")


def test_finished_and_damaged_files_are_answered_without_torch(upscale, trivial_weights, photo, tmp_path):
    upscale("a.png")
    (tmp_path / "cut.png").write_bytes(photo.read_bytes()[:-200])
    script = "import sys; from himamba_cli.commands.app import run; print(run(sys.argv[1:]), 'torch' in sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", script, "upscale", ".", "-m", trivial_weights], capture_output=True, text=True
    )
    assert result.stdout == "1 False\n" and "1 done already" in result.stderr and "cut off" in result.stderr


def test_ctrl_c_leaves_nothing(trivial_weights, tmp_path, files):
    save(tmp_path / "a.bmp", smooth(60, 60).repeat(30, 0).repeat(30, 1))
    command = [sys.executable, "-c", "from himamba_cli.commands.app import main; main()", "upscale", tmp_path / "a.bmp"]
    command += ["-m", trivial_weights, "--backend", "reference", "--format", "png", "-s", "16"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL)
    ) as process:
        while process.poll() is None and not any(path.stat().st_size for path in tmp_path.glob(".*.part")):
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate()[1]
    assert (process.returncode, files()) == (130, ["a.bmp"])


def test_odd_files_fail_alone(upscale, photo, tmp_path):
    tifffile.imwrite("nan.tif", np.float32([[0, np.nan], [1, 0]]))
    tifffile.imwrite("map.tif", smooth(), extratags=[(34735, "H", 4, (1, 1, 0, 0)), (33550, "d", 1, (1.0,))])
    (tmp_path / "gone.png").symlink_to("nowhere.png")
    (tmp_path / "unreachable.png").symlink_to("x" * 300)
    result = upscale(".", "y" * 300)
    assert result.status == 1 and result.out.startswith("a_x4.png") and result.err.endswith(", 5 failed\n")
    assert all(f"{name}: " in result.err for name in ("nan.tif", "map.tif", "gone.png", "unreachable.png"))


def test_files_left_unwritten_when_standard_output_fails_are_no_success(upscale, photo, tmp_path, monkeypatch):
    def tell(self, line):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("himamba_cli.commands.upscale.Session.tell", tell)
    save(tmp_path / "b.png")
    result = upscale(".")
    assert (result.status, result.err) == (1, "error: No space left on device\n")


def test_a_tiff_with_a_long_maker_note_is_known_as_done(upscale, tmp_path):
    tags = Image.Exif()
    tags[34665] = {37500: b"note" * 50_000}
    save(tmp_path / "a.png", exif=tags)
    upscale(".", "--format", "tif")
    assert upscale(".", "--format", "tif").err == "1 done already, 1 skipped as earlier outputs\n"


def test_a_missing_extra_is_reported_before_the_model_works(upscale, photo, files, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyjpegxl", None)
    monkeypatch.setattr("himamba_cli.engine.Engine.strips", lambda *_, **__: pytest.fail("the model ran"))
    result = upscale("a.png", "--format", "jxl")
    assert (result.status, files()) == (1, ["a.png"]) and "install pyjpegxl" in result.err
