"""The page's style sheet, light or dark as the reader's system is."""

STYLE = """
:root {
  color-scheme: light dark;
  --page: #f6f7f9; --card: #fff; --ink: #1b2230; --quiet: #626d80; --rule: #e2e6ec;
  --blue: #2563eb; --orange: #e07000; --green: #0b8f6a; --red: #d6384f; --purple: #8b5cf6; --grey: #7b8698;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #12161d; --card: #1b212b; --ink: #e4e8ef; --quiet: #98a3b5; --rule: #2e3744;
    --blue: #6a9cff; --orange: #ffa245; --green: #35c79c; --red: #ff7187; --purple: #b394ff;
  }
}
* { box-sizing: border-box; }
body {
  max-width: 1400px; margin: 0 auto; padding: 24px; background: var(--page); color: var(--ink);
  font: 14px/1.45 system-ui, "Segoe UI", Helvetica, Arial, sans-serif; overflow-wrap: anywhere;
}
h1 { margin: 0; font-size: 26px; }
h2 { margin: 22px 0 8px; font-size: 17px; }
h3 { margin: 0 0 6px; font-size: 14px; }
p, pre, figure { margin: 0; }
pre { font: 12px/1.65 ui-monospace, Menlo, Consolas, monospace; white-space: pre-wrap; }
small { margin-left: 6px; font-size: 12px; font-weight: 400; }
small, .quiet, .given, .legend, .axis, footer, .headlines { color: var(--quiet); }
b { color: var(--ink); font-weight: 600; }
summary { padding: 6px 0; font-weight: 600; cursor: pointer; }
figure, .headlines div, .lanes, .group, table, #config pre {
  padding: 10px 14px; border: 1px solid var(--rule); border-radius: 8px; background: var(--card);
}

.c1, .training, .running { --hue: var(--blue); }
.c2, .sending, .stopped, .unfinished, .note { --hue: var(--orange); }
.c3, .playing, .up, .finished { --hue: var(--green); }
.c4, .down, .failed { --hue: var(--red); }
.c5 { --hue: var(--purple); }
.c6, .level, .out, body { --hue: var(--grey); }
.generating { --hue: color-mix(in srgb, var(--green) 55%, var(--card)); }
.waiting { --hue: var(--rule); }
.badge, .note { background: color-mix(in srgb, var(--hue) 18%, transparent); border-radius: 10px; }
.badge { padding: 1px 9px; font-size: 12px; font-weight: 600; vertical-align: middle; white-space: nowrap; }
.note { margin-top: 8px; padding: 8px 14px; }

.headlines { display: flex; flex-wrap: wrap; gap: 10px; margin-top: 14px; }
.headlines div { flex: auto; white-space: nowrap; }
.headlines p { font-size: 19px; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(280px, 1fr)); gap: 10px; }
figcaption { font-weight: 600; }
svg { display: block; width: 100%; }
figure svg { overflow: visible; }
svg text { fill: var(--quiet); font-size: 11px; }
.grid { stroke: var(--rule); }
polyline { fill: none; stroke: var(--hue); stroke-width: 1.8; stroke-linejoin: round; }
polygon { fill: var(--hue); opacity: 0.16; }
circle { stroke: transparent; stroke-width: 8; }
circle, rect { fill: var(--hue); }
.error { fill: none; stroke: var(--hue); }
.legend, footer { display: flex; flex-wrap: wrap; gap: 0 12px; font-size: 12px; }
.key::before {
  content: ""; display: inline-block; width: 9px; height: 9px; margin-right: 5px; border-radius: 2px;
  background: var(--hue);
}

.lanes { display: grid; grid-template-columns: max-content 1fr max-content; gap: 5px 12px; align-items: center; }
.lanes svg { height: 18px; border-radius: 3px; background: var(--rule); }
.lanes p { grid-column: 2; }
.axis { display: flex; justify-content: space-between; font-size: 11px; }
table { width: 100%; }
td { padding: 2px 12px 2px 0; vertical-align: top; white-space: nowrap; }
td:last-child { width: 100%; }

.group { margin-bottom: 10px; }
.prompt { display: flex; flex-direction: column-reverse; max-height: 130px; margin-bottom: 8px; overflow: auto; }
.cards { display: grid; grid-template-columns: repeat(auto-fill, minmax(260px, 1fr)); gap: 8px; }
article {
  display: flex; flex-direction: column; gap: 4px; padding: 6px 10px; border: 1px solid var(--rule);
  border-left: 3px solid var(--hue); border-radius: 6px;
}
article header { display: flex; justify-content: space-between; font-size: 12px; color: var(--quiet); }
article pre { flex: auto; max-height: 420px; overflow: auto; }
.advantage { color: var(--hue); }
.problem { color: var(--red); }
mark { color: var(--ink); background: color-mix(in srgb, var(--hue) 15%, transparent); }
mark:nth-of-type(even) { background: color-mix(in srgb, var(--hue) 30%, transparent); }
mark:hover { outline: 1px solid var(--hue); }
mark:empty::before { content: "∅"; }
.out mark { background: none; text-decoration: underline dotted var(--hue); }
.gap { display: block; margin: 4px 0; border-block: 1px dashed var(--rule); color: var(--quiet); text-align: center; }
"""
