"""Lines of pen strokes as an SVG or a PNG."""

from .lines import strokes_of

LINE_HEIGHT, MARGIN, PEN_WIDTH = 90, 16, 2.4
INK, PAPER = "#1b2a5c", "#ffffff"


def save(pens, path):
    strokes, width, height = _laid_out([strokes_of(pen) for pen in pens])
    path.parent.mkdir(parents=True, exist_ok=True)
    FORMATS[path.suffix.lower()](strokes, width, height, path)


def _laid_out(lines):
    """One line below the other, all at the scale that fits the tallest."""
    extents = [[(min(axis), max(axis)) for axis in zip(*sum(line, []), strict=True)] for line in lines]  # noqa: RUF017
    scale = LINE_HEIGHT / max(max(y[1] - y[0], (x[1] - x[0]) / 100, 1e-6) for x, y in extents)
    strokes, top = [], MARGIN
    for line, ((left, _), (low, high)) in zip(lines, extents, strict=True):
        strokes += [[(MARGIN + (x - left) * scale, top + (y - low) * scale) for x, y in s] for s in line]
        top += (high - low) * scale + MARGIN
    return strokes, round(max(x for stroke in strokes for x, _ in stroke) + MARGIN), round(top)


def _svg(strokes, width, height, path):
    # The first point twice, so that a stroke of one point shows as a dot.
    moves = " ".join(
        "M" + " ".join(f"{x:.1f},{y:.1f}" for x, y in [stroke[0], *stroke]) for stroke in strokes
    )
    path.write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}">\n'
        f'<rect width="100%" height="100%" fill="{PAPER}"/>\n'
        f'<path d="{moves}" fill="none" stroke="{INK}" stroke-width="{PEN_WIDTH}" '
        'stroke-linecap="round" stroke-linejoin="round"/>\n</svg>\n'
    )


def _png(strokes, width, height, path, finer=4):
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (width * finer, height * finer), PAPER)
    canvas, radius = ImageDraw.Draw(image), PEN_WIDTH * finer / 2
    for stroke in strokes:
        points = [(x * finer, y * finer) for x, y in stroke]
        canvas.line(points, INK, round(2 * radius))
        for x, y in points:
            canvas.ellipse((x - radius, y - radius, x + radius, y + radius), INK)
    image.reduce(finer).save(path)


FORMATS = {".svg": _svg, ".png": _png}
