"""Draws speeds as an SVG bar chart that reads on a light or a dark page."""

from html import escape

COLOURS = ["#e8833a", "#8b949e", "#58809f", "#7a9e7e"]
WIDTH, LABELS, LONGEST_BAR, BAR, GAP, TOP = 720, 170, 470, 15, 14, 58


def draw_chart(results, caption):
    """`results` is {measure: {engine: tokens per second}}. Each measure has a scale of its own."""
    engines = list(next(iter(results.values())))
    colours = {engine: COLOURS[i % len(COLOURS)] for i, engine in enumerate(engines)}
    parts = [_text(0, 16, f"Tokens per second. {caption}")]
    for i, engine in enumerate(engines):
        x = LABELS + 130 * i
        parts += [_bar(x, 30, 13, colours[engine]), _text(x + 19, 41, engine)]
    y = TOP
    for measure in sorted(results, key=lambda name: not name.startswith("Prefill")):
        speeds = results[measure]
        parts.append(_text(0, y + BAR * len(speeds) / 2 + 4, measure))
        for engine, speed in speeds.items():
            length = LONGEST_BAR * speed / max(speeds.values())
            parts += [_bar(LABELS, y, length, colours[engine])]
            parts += [_text(LABELS + length + 6, y + 11, f"{speed:,.0f}")]
            y += BAR
        y += GAP
    size = f'width="{WIDTH}" height="{y}" viewBox="0 0 {WIDTH} {y}"'
    style = 'font-family="system-ui, sans-serif" font-size="13" fill="#767f8a"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>', *parts, "</svg>\n"]
    )


def _text(x, y, text):
    return f'<text x="{x:.0f}" y="{y:.0f}">{escape(text)}</text>'


def _bar(x, y, length, colour):
    return f'<rect x="{x}" y="{y}" width="{length:.0f}" height="{BAR - 2}" rx="2" fill="{colour}"/>'
