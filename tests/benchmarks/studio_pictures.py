"""Takes the pictures in docs/images from the real window.

    xvfb-run -a -s "-screen 0 2560x1440x24" python -m tests.benchmarks.studio_pictures

With --every-view FOLDER it takes each view instead, in both themes and two sizes, to be looked over.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
import onnx
from PySide6.QtCore import QPoint, QRect
from PySide6.QtGui import QImage
from PySide6.QtWidgets import QApplication

from tests.app.studio.driver import click, click_row, entries, pause, pick, scratch_studio, type_into, wait_until
from tests.benchmarks.models import FOLDER, model_file
from tilewright.api.examples import example_path
from tilewright_app.studio.dialogs.shapes import ShapesDialog
from tilewright_app.studio.menus import choose_theme

IMAGES = Path(__file__).parents[2] / "docs" / "images"
SIZES = ((1366, 768), (2560, 1440))


def take(studio, path, widget=None):
    """From the screen, so that open menus are in the picture."""
    studio.settle(600)
    pause(0.2)
    widget = widget or studio.window
    area = QRect(widget.mapToGlobal(QPoint()), widget.size())
    path.parent.mkdir(parents=True, exist_ok=True)
    picture = QApplication.primaryScreen().grabWindow(0, *area.getRect()).toImage()
    assert not picture.isNull(), "this needs a display"
    with_palette(picture).save(str(path))


def with_palette(picture):
    """In 256 colours, which makes a file a third of the size: the commonest, and then those that they match worst."""
    picture = picture.convertToFormat(QImage.Format.Format_ARGB32)
    colours, counts = np.unique(np.frombuffer(picture.constBits(), np.uint32), return_counts=True)
    channels, distances, palette = colours.view(np.uint8).reshape(-1, 4).astype(float), 1.0e9, []
    for _ in range(256):
        chosen = np.argmax(counts * distances)
        palette.append(int(colours[chosen]))
        distances = np.minimum(distances, ((channels - channels[chosen]) ** 2).sum(1))
    return picture.convertToFormat(QImage.Format.Format_Indexed8, palette)


def arrange(studio, size, theme):
    choose_theme(theme)
    studio.window.setGeometry(0, 0, *size)
    pause(0.2)
    if studio.window.workspace:
        studio.choose("&View", "Reset the layout")


def tuned(studio, path, seconds):
    workspace = studio.open_with_usual_shapes(path)
    studio.start_tuning(seconds)
    studio.settle(seconds + 600)
    for row in (1, 0):  # the graph goes to a kernel when the selection changes
        click_row(workspace.kernels.table, row)
        studio.settle(600)
    return workspace


def tour(studio, options):
    workspace = tuned(studio, model_file("resnet18", options.folder), options.budget)
    arrange(studio, (1500, 860), "dark")
    studio.show(workspace.loops)
    take(studio, IMAGES / "studio.png")

    arrange(studio, SIZES[0], "light")
    for panel in (workspace.search, workspace.roofline, workspace.memory):
        take(studio, IMAGES / f"{panel.title.lower()}.png", studio.show(panel))
    code = studio.show(workspace.code)
    click(code.forms, code.forms.tabRect(code.forms.count() - 1).center())
    take(studio, IMAGES / "code.png", code)

    loops = studio.show(workspace.loops)
    loops.offer_steps(loops.tree.mapToGlobal(QPoint(200, 30)))
    loops.step_menu.setActiveAction(entries(loops.step_menu)["Annotate"])
    take(studio, IMAGES / "steps.png", loops)
    loops.step_menu.hide()

    workspace = studio.open_with_usual_shapes(example_path("transformer"))
    click(studio.show(workspace.profile).start)
    take(studio, IMAGES / "profile.png", workspace.profile)

    workspace = studio.open(example_path("mobile"))
    wait_until(lambda: not workspace.surveying.is_measuring)
    take(studio, IMAGES / "overview.png", studio.show(workspace.overview))
    pick(workspace.controls.target, "cortex-m4")
    studio.settle(600)
    click(studio.show(workspace.tradeoff).find_plans)
    take(studio, IMAGES / "trade-off.png", workspace.tradeoff)
    refused(studio)
    quantised(studio)
    ranges(studio, model_file("minilm", options.folder))


def ranges(studio, path):
    workspace = studio.drop(path)
    take(studio, IMAGES / "shapes.png", dialog := studio.dialog(ShapesDialog))
    click(dialog.confirm)
    studio.settle(600)
    wait_until(lambda: not workspace.surveying.is_measuring, 600)
    with_palette(studio.show(workspace.overview).plot.grab().toImage()).save(str(IMAGES / "sizes.png"))


def quantised(studio, folder=IMAGES):
    """On made-up samples, which suit the example's made-up weights."""
    studio.empty()
    arrange(studio, SIZES[0], "dark")
    workspace = studio.open(example_path("cnn"))
    (image,) = map(workspace.document.graph.values.get, workspace.document.graph.inputs)
    np.savez(path := studio.db.with_name("samples.npz"), np.random.default_rng(0).normal(size=(32, *image.shape)))
    studio.drop(path)
    studio.settle(600)
    type_into(workspace.quantize.budget, "0.01")
    click(workspace.quantize.start)
    studio.settle(600)
    click_row(workspace.quantize.table, 0)
    take(studio, folder / "quantise.png")
    arrange(studio, SIZES[0], "light")


def refused(studio):
    model = onnx.load(example_path("cnn"))
    node = [node for node in model.graph.node if node.op_type == "Relu"][2]
    node.domain, node.op_type, node.name = "com.example", "Swirl", "block.0/Swirl"
    node.attribute.append(onnx.helper.make_attribute("turns", 3))
    model.opset_import.add(domain=node.domain, version=1)
    onnx.save(model, path := studio.db.with_name("swirl.onnx"))
    workspace = studio.drop(path)
    studio.settle()
    take(studio, IMAGES / "refused.png", workspace.file_page)


def every_view(studio, options):
    for name in options.models:
        workspace = tuned(studio, model_file(name, options.folder), options.budget)
        for panel, start in (
            (workspace.check, workspace.check.random),
            (workspace.tradeoff, workspace.tradeoff.find_plans),
        ):
            studio.show(panel)
            click(start)
            studio.settle(600)
        for size, theme in itertools.product(SIZES, ("light", "dark")):
            arrange(studio, size, theme)
            for panel in workspace.panels:
                studio.show(panel)
                take(studio, options.every_view / f"{Path(name).stem}-{size[0]}-{theme}-{panel.title}.png")
        studio.window.close_page(workspace)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=FOLDER, help="where the benchmark models are kept")
    parser.add_argument("--budget", type=int, default=40, help="seconds of tuning for each model")
    parser.add_argument("--db", type=Path, help="records to start from and add to; by default there are none")
    parser.add_argument("--every-view", type=Path, metavar="FOLDER")
    parser.add_argument("--models", nargs="+", default=["resnet18", "minilm"], help="for --every-view")
    options = parser.parse_args()
    with scratch_studio(db=options.db) as studio:
        (every_view if options.every_view else tour)(studio, options)


if __name__ == "__main__":
    main()
