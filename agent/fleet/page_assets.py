"""The fleet page's style and script."""

STYLE = """
:root { color-scheme: light dark; --page: #f4f5f7; --card: #fff; --ink: #1b2230; --soft: #5d6779; --line: #e1e4ea;
  --good: #1a8f5c; --probation: #8ad1ad; --shadow: #7a5cd6; --updating: #3f8fe0; --rejected: #cf3b3b;
  --stale: #b97708; }
@media (prefers-color-scheme: dark) {
  :root { --page: #12161d; --card: #1c222c; --ink: #e7eaf0; --soft: #9aa4b5; --line: #323a48; --rejected: #f06a6a;
    --stale: #e0a030; }
}
* { box-sizing: border-box; }
body { margin: 0 auto; max-width: 1160px; padding: 24px; background: var(--page); color: var(--ink);
  font: 14px/1.5 system-ui, sans-serif; overflow-wrap: anywhere; font-variant-numeric: tabular-nums; }
header { display: flex; flex-wrap: wrap; gap: 16px; justify-content: space-between; align-items: center; }
h1 { margin: 0; font-size: 26px; }
h2 { margin: 0 0 8px; font-size: 19px; }
h2 .soft { margin-left: 8px; font-size: 14px; }
h3 { margin: 18px 0 6px; color: var(--soft); font-size: 12px; letter-spacing: .05em; text-transform: uppercase; }
section > h3:first-child { margin-top: 0; }
p { margin: 4px 0; }
ul { margin: 0; padding: 0; list-style: none; }
.soft { color: var(--soft); font-weight: normal; }
section, .tile { background: var(--card); border: 1px solid var(--line); border-radius: 10px; }
section { margin-top: 16px; padding: 20px; overflow: hidden; }
.tiles { display: flex; flex-wrap: wrap; gap: 10px; }
.tile { min-width: 116px; padding: 8px 14px; color: var(--soft); }
.tile b { display: block; color: var(--ink); font-size: 22px; }
.tile.stale b { color: var(--stale); }
.tile.broken b, .tile.drifted b { color: var(--rejected); }
.progress { display: flex; gap: 2px; height: 22px; margin: 10px 0 8px; border-radius: 6px; overflow: hidden; }
.progress i { min-width: 3px; }
.legend { display: flex; flex-wrap: wrap; gap: 4px 18px; margin-bottom: 14px; }
.legend i { display: inline-block; width: 10px; height: 10px; margin-right: 6px; border-radius: 3px; }
i.good, i.ok { background: var(--good); }
i.probation { background: var(--probation); }
i.shadow { background: var(--shadow); }
i.updating { background: var(--updating); }
i.rejected, i.drifted { background: var(--rejected); }
i.stale { background: var(--stale); }
i.offered { background: var(--line); }
i.reference { background: var(--soft); }
.alarms + .legend { margin-top: 10px; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 320px), 1fr)); gap: 14px 28px; }
.charts figure { min-width: 0; margin: 0; }
.charts ul { display: flex; gap: 5px; margin-top: 4px; }
.charts li { display: flex; flex: 1; flex-direction: column; align-items: center; min-width: 0; }
.charts li div { display: flex; align-items: flex-end; width: 100%; height: 90px;
  border-bottom: 1px solid var(--line); }
.charts li i { flex: 1; }
.charts li span { max-height: 70px; margin-top: 4px; overflow: hidden; color: var(--soft); font-size: 11px;
  text-overflow: ellipsis; white-space: nowrap; writing-mode: vertical-rl; }
.wide { overflow-x: auto; }
table { width: 100%; min-width: 720px; border-collapse: collapse; }
th { color: var(--soft); font-size: 12px; text-align: left; white-space: nowrap; }
th, td { padding: 6px 14px 6px 0; border-bottom: 1px solid var(--line); }
.versions :is(td, th):nth-child(n+2):nth-child(-n+7) { text-align: right; white-space: nowrap; }
.devices td { vertical-align: top; min-width: 100px; }
.devices td:nth-child(4) { white-space: nowrap; }
.devices td:nth-child(5) { width: 38%; color: var(--soft); }
.devices .stale td:nth-child(4) { color: var(--stale); }
.latency { position: relative; height: 12px; min-width: 200px; }
.latency i { position: absolute; height: 100%; border-radius: 3px; background: var(--updating); }
.latency .p99 { opacity: .3; }
.reasons li { display: flex; gap: 12px; padding: 4px 0; }
.count { flex: 0 0 52px; color: var(--rejected); font-size: 16px; text-align: right; }
input, button { padding: 7px 12px; border: 1px solid var(--line); border-radius: 6px; background: var(--page);
  color: inherit; font: inherit; }
input { width: min(100%, 420px); margin-bottom: 8px; }
button { margin-top: 12px; cursor: pointer; }
"""

SCRIPT = """
const [filter, more, matches] = ["filter", "more", "matches"].map(id => document.getElementById(id));
const rows = JSON.parse(document.getElementById("rows").textContent);
const texts = rows.map(row => row.join(" ").toLowerCase());
const body = document.querySelector("#devices tbody");
let found = rows;

function extend(count) {
  for (const row of found.slice(body.rows.length, body.rows.length + count)) {
    const line = body.insertRow();
    line.className = row[3].endsWith("stale") ? "stale" : "";
    for (const cell of row) line.insertCell().textContent = cell;
  }
  more.hidden = body.rows.length >= found.length;
  matches.textContent = `${body.rows.length.toLocaleString("en")} of ${found.length.toLocaleString("en")}`;
}

function search() {
  const wanted = filter.value.trim().toLowerCase();
  found = rows.filter((_, at) => texts[at].includes(wanted));
  body.replaceChildren();
  extend(25);
}

filter.addEventListener("input", search);
more.addEventListener("click", () => extend(200));
search();
"""
