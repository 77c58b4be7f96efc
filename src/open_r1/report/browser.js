// The rollout browser. A run's text only ever becomes text nodes, never markup.
"use strict";

const GROUPS_AT_ONCE = 10;
const runs = JSON.parse(document.getElementById("data").textContent);
const form = document.getElementById("filters");
const field = (name) => form.elements[name];
const byId = (id) => document.getElementById(id);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
let run, waiting;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children.filter((child) => child !== null));
  return made;
}

function tableRow(tag, cells) {
  return element("tr", "", ...cells.map(([className, content]) => element(tag, className, content)));
}

function rowLink(row, label) {
  const link = element("button", "link", label);
  link.onclick = () => {
    clear();
    field("row").value = row;
    filter();
    byId("rollouts").scrollIntoView();
  };
  return link;
}

function rewardOf(completion, name) {
  return completion.rewards[run.rewards.indexOf(name)] ?? null;
}

function showTurn({ role, kind, text, crops }) {
  const pictures = crops.map((place) => Object.assign(new Image(), { src: run.crops[place], alt: `A picture from ${role}` }));
  const label = kind === "written" ? null : element("span", "quiet", role);
  return element("div", `turn ${kind}`, label, ...pictures, text ? element("div", "text", text) : null);
}

function allText(completion) {
  return [...(completion.turns ?? []), completion].map(({ text }) => text).join("\n");
}

function showGroup({ group, matches }) {
  const row = run.rows[group.row];
  const pictures = row.pictures.map((src) => Object.assign(new Image(), { src, alt: `A picture of row ${group.row}` }));
  const prompt = element(
    "div", "",
    element("b", "", `Step ${group.step}`), " · ", rowLink(group.row, `follow row ${group.row}`),
    element("div", "pictures", ...pictures),
    row.missing && element("p", "quiet", `No picture: ${row.missing}`),
    element("p", "question", row.question),
    row.solution === null ? null : element("p", "", element("span", "quiet", "Solution "), element("b", "solution", row.solution)),
  );
  const names = ["completion", "answer", ...run.rewards.map((name) => name.replace(/_reward$/, "")), "advantage"];
  const lines = group.completions.map((completion, place) => {
    const deciding = run.deciding.map((name) => rewardOf(completion, name)).find((value) => value !== null) ?? null;
    const verdict = deciding === null ? "" : deciding >= run.solvedAt ? "good" : "bad";
    const advantage = completion.advantage;
    const line = tableRow("td", [
      ["", element("div", "", ...(completion.turns ?? []).map(showTurn), element("div", "text", completion.text))],
      [`answer ${verdict}`, completion.answer ?? element("span", "quiet", "none")],
      ...completion.rewards.map((value) => ["tight", value === null ? "–" : String(+value.toPrecision(3))]),
      ["tight", advantage === null ? "left out" : (advantage > 0 ? "+" : "") + advantage.toFixed(2)],
    ]);
    line.className = matches[place] ? "completion" : "completion faded";
    return line;
  });
  const table = element("table", "", tableRow("th", names.map((name) => ["", name])), ...lines);
  return element("article", "card group", prompt, table);
}

function showHistory(groups) {
  const name = run.deciding.find((reward) => rewardOf(groups[0].completions[0], reward) !== null) ?? run.rewards[0];
  const means = groups.map((group) => {
    const values = group.completions.map((completion) => rewardOf(completion, name)).filter((value) => value !== null);
    return values.reduce((sum, value) => sum + value, 0) / (values.length || 1);
  });
  const low = Math.min(0, ...means), high = Math.max(1, ...means);
  const bars = means.map((mean, place) => {
    const bar = element("div", "");
    bar.style.height = `${(100 * (mean - low)) / (high - low)}%`;
    bar.title = `step ${groups[place].step}: ${mean.toFixed(2)}`;
    return bar;
  });
  const ends = [0, groups.length - 1].map((place) => `${means[place].toFixed(2)} at step ${groups[place].step}`);
  const title = element("b", "", `Row ${groups[0].row}: mean ${name}, from ${ends[0]} to ${ends[1]}`);
  return element("div", "card", title, element("div", "bars", ...bars));
}

function showMore() {
  byId("groups").append(...waiting.splice(0, GROUPS_AT_ONCE).map(showGroup));
  byId("more").hidden = !waiting.length;
}

function filter() {
  const number = (name, otherwise) => (field(name).value === "" ? otherwise : Number(field(name).value));
  const [firstStep, lastStep, row] = [number("firstStep", -Infinity), number("lastStep", Infinity), number("row", null)];
  const [least, most] = [number("least", -Infinity), number("most", Infinity)];
  const text = field("text").value.toLowerCase();
  const hasReward = (completion) => {
    const value = rewardOf(completion, field("reward").value);
    return value === null ? least === -Infinity && most === Infinity : least <= value && value <= most;
  };
  const inRange = run.groups.filter((group) => firstStep <= group.step && group.step <= lastStep && (row ?? group.row) === group.row);
  waiting = inRange
    .map((group) => {
      const isAsked = run.rows[group.row].question.toLowerCase().includes(text);
      return { group, matches: group.completions.map((completion) => hasReward(completion) && (isAsked || allText(completion).toLowerCase().includes(text))) };
    })
    .filter(({ matches }) => matches.includes(true));
  if (row === null) waiting.reverse();
  const order = row === null ? "newest first" : "oldest first";
  byId("count").textContent = `${counted(waiting.length, "group")}, ${order}. Completions that a filter leaves out are faded.`;
  byId("history").replaceChildren(...(row !== null && inRange.length > 1 ? [showHistory(inRange)] : []));
  byId("groups").replaceChildren();
  showMore();
}

function showNeverSolved() {
  const panel = byId("never-solved");
  panel.hidden = run.deciding.length === 0;
  const listed = run.neverSolved.length < run.neverSolvedCount ? `; the ${run.neverSolved.length} most tried are listed` : "";
  panel.querySelector("summary").replaceChildren(
    element("b", "", `${run.neverSolvedCount.toLocaleString("en")} of ${counted(run.rowCount, "row")} never solved `),
    element("span", "quiet", `no completion got ${run.solvedAt} from ${run.deciding.join(" or ")}${listed}`),
  );
  const lines = run.neverSolved.map(({ row, question, solution, tries }) =>
    tableRow("td", [["tight", row in run.rows ? rowLink(row, String(row)) : String(row)], ["", question], ["", solution], ["tight", String(tries)]]),
  );
  panel.querySelector("table").replaceChildren(tableRow("th", ["row", "question", "solution", "tries"].map((name) => ["", name])), ...lines);
}

function clear() {
  for (const input of form.querySelectorAll("input")) input.value = "";
}

function chooseRun() {
  run = runs[field("run").selectedIndex];
  field("reward").replaceChildren(...run.rewards.map((name) => new Option(name, name, false, name === run.deciding[0])));
  byId("sampled").replaceChildren(...run.notes.map((note) => element("p", "", note)));
  showNeverSolved();
  filter();
}

field("run").append(...runs.map(({ name }) => new Option(name)));
field("run").parentElement.hidden = runs.length < 2;
form.oninput = (event) => (event.target === field("run") ? chooseRun() : filter());
form.onsubmit = (event) => event.preventDefault();
byId("clear").onclick = () => (clear(), filter());
byId("more").onclick = showMore;
chooseRun();
