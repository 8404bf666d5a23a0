"""Draw the picture of each family in schedules.md: `python docs/draw_gallery.py`."""

import re
from pathlib import Path

import stepsize as ss

DOCS = Path(__file__).parent
WIDTH, HEIGHT, STEPS = 200, 70, 1000

for text, file in re.findall(r"^\| `(.+?)` \|.*\((img/.+\.svg)\)", (DOCS / "schedules.md").read_text(), re.MULTILINE):
    schedule = ss.parse(text).over(STEPS)
    points = " ".join(
        f"{t * WIDTH / STEPS:g},{(1 - schedule(t) / schedule.peak) * HEIGHT:.1f}" for t in range(0, STEPS, 4)
    )
    (DOCS / file).parent.mkdir(parents=True, exist_ok=True)
    (DOCS / file).write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" fill="none" '
        f'viewBox="-3 -3 {WIDTH + 6} {HEIGHT + 6}"><path d="M0 0V{HEIGHT}H{WIDTH}" stroke="#9ca3af"/>'
        f'<polyline points="{points}" stroke="#c2410c" stroke-width="2"/></svg>\n'
    )
