// The rollout browser. A run's text only ever becomes text nodes, never markup.
"use strict";

const GROUPS_AT_ONCE = 10;
const FILTERS = ["firstStep", "lastStep", "least", "most", "text", "question", "row"];
const runs = JSON.parse(byId("data").textContent);
const form = byId("filters");
const field = (name) => form.elements[name];
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const noFilters = Object.fromEntries([...FILTERS, "listed"].map((name) => [name, ""]));
let run, waiting, searches, shownState;

// A pattern that finds the text as it is written, in any case. Null if there is none.
function search(text) {
  return text ? new RegExp(`(${text.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&")})`, "iu") : null;
}

function marked(text, pattern) {
  return pattern ? text.split(pattern).map((part, place) => (place % 2 ? element("mark", "", part) : part)) : [text];
}

function tableRow(tag, cells) {
  return element("tr", "", ...cells.map(([className, content]) => element(tag, className, content)));
}

function rowLink(row, label) {
  const link = element("button", "link", label);
  link.onclick = () => view.go({ ...noFilters, row, at: "filters" });
  return link;
}

function rewardOf(completion, name) {
  return completion.rewards[run.rewards.indexOf(name)] ?? null;
}

// What a turn of the model's earned, and whether it reached its limit.
function showVerdicts({ reward, won, cutOff }) {
  const words = [reward === undefined ? "" : `reward ${reward}`, won === undefined ? "" : won ? "won" : "not won", cutOff ? "at --max_turn_length" : ""];
  const said = words.filter(Boolean).join(" · ");
  return said ? element("span", `earned ${won || reward > 0 ? "good" : reward < 0 ? "bad" : "quiet"}`, said) : null;
}

function showTurn(turn) {
  const { role, kind, text, crops } = turn;
  const pictures = crops.map((place) => Object.assign(new Image(), { src: run.crops[place], alt: `A picture from ${role}` }));
  const label = kind === "written" ? null : element("span", "quiet", role);
  return element("div", `turn ${kind}`, label, ...pictures, text ? element("div", "text", ...marked(text, searches.text)) : null, showVerdicts(turn));
}

// A game is a strip of moves, each under the screen that it answered.
function showCompletion(completion) {
  const last = [element("div", "text", ...marked(completion.text, searches.text)), showVerdicts(completion)];
  const turns = completion.turns ?? [];
  if (completion.won === undefined) return element("div", "", ...turns.map(showTurn), ...last);
  const moves = [[]];
  for (const turn of turns) {
    moves.at(-1).push(showTurn(turn));
    if (turn.kind === "written") moves.push([]);
  }
  moves.at(-1).push(element("div", "turn written", ...last));
  return element("div", "replay", ...moves.map((parts, place) => element("div", "move", element("span", "quiet", `move ${place + 1}`), ...parts)));
}

function hasText(completion) {
  return !searches.text || [...(completion.turns ?? []), completion].some(({ text }) => searches.text.test(text));
}

function showGroup({ group, matches }) {
  const row = run.rows[group.row];
  const pictures = row.pictures.map((src) => Object.assign(new Image(), { src, alt: `A picture of row ${group.row}` }));
  const prompt = element(
    "div", "",
    element("b", "", `Step ${group.step}`), " · ", rowLink(group.row, `follow row ${group.row}`),
    element("div", "pictures", ...pictures),
    row.missing && element("p", "quiet", `No picture: ${row.missing}`),
    element("p", "question", ...marked(row.question, searches.question)),
    row.solution === null ? null : element("p", "", element("span", "quiet", "Solution "), element("b", "solution", row.solution)),
  );
  const names = ["completion", "answer", ...run.rewards.map((name) => name.replace(/_reward$/, "")), "advantage"];
  const lines = group.completions.map((completion, place) => {
    const deciding = run.deciding.map((name) => rewardOf(completion, name)).find((value) => value !== null) ?? null;
    const isSolved = completion.won ?? (deciding === null ? null : deciding >= run.solvedAt);
    const verdict = isSolved === null ? "" : isSolved ? "good" : "bad";
    const answer = completion.won === undefined ? completion.answer : completion.won ? "won" : "not won";
    const advantage = completion.advantage;
    const line = tableRow("td", [
      ["", showCompletion(completion)],
      [`answer ${verdict}`, answer ?? element("span", "quiet", "none")],
      ...completion.rewards.map((value) => ["tight", value === null ? "–" : String(+value.toPrecision(3))]),
      ["tight", advantage === null ? "left out" : (advantage > 0 ? "+" : "") + advantage.toFixed(2)],
    ]);
    names.forEach((name, column) => (line.cells[column].dataset.label = name));
    line.className = matches[place] ? "completion" : "completion faded";
    return line;
  });
  const table = element("table", "", tableRow("th", names.map((name) => ["", name])), ...lines);
  return element("article", "card group", prompt, table);
}

function showRow(number) {
  const row = run.rows[number];
  if (!row) return element("div", "card", `Row ${number} is not in this page.`);
  const groups = run.groups.filter((group) => group.row === number);
  const tried = `Row ${number} was tried ${counted(row.tries, "time")}, in ${counted(row.groups, "group")}`;
  const held = groups.length < row.groups ? ` This page holds ${groups.length} of those groups.` : "";
  const title = element("b", "", `${tried}${row.neverSolved ? ", and never solved" : ""}.${held}`);
  return element("div", "card", title, ...(groups.length > 1 && run.rewards.length ? showHistory(groups) : []));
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
  return [element("p", "", `Mean ${name}, from ${ends[0]} to ${ends[1]}`), element("div", "bars", ...bars)];
}

// Lengthens the list to so many groups.
function showUpTo(count) {
  const listed = byId("groups").childElementCount;
  const groups = waiting.splice(0, Math.max(count - listed, 0)).map(showGroup);
  groups.forEach((group, place) => (group.id = `group-${listed + place + 1}`));
  byId("groups").append(...groups);
  byId("more").hidden = !waiting.length;
  // A long text scrolls in its box, and its first match must not be out of sight.
  for (const mark of groups.flatMap((group) => [...group.querySelectorAll("mark:first-of-type")])) {
    mark.parentElement.scrollTop = mark.offsetTop - 60;
  }
}

function filter(state) {
  const number = (name, otherwise) => (Number.isFinite(parseFloat(state[name])) ? parseFloat(state[name]) : otherwise);
  const [firstStep, lastStep, row] = [number("firstStep", -Infinity), number("lastStep", Infinity), number("row", null)];
  const [least, most] = [number("least", -Infinity), number("most", Infinity)];
  searches = { text: search(state.text), question: search(state.question) };
  const hasReward = (completion) => {
    const value = rewardOf(completion, field("reward").value);
    return value === null ? least === -Infinity && most === Infinity : least <= value && value <= most;
  };
  const inSteps = run.groups.filter(({ step }) => firstStep <= step && step <= lastStep);
  waiting = inSteps
    .filter((group) => (row ?? group.row) === group.row && (searches.question?.test(run.rows[group.row].question) ?? true))
    .map((group) => ({ group, matches: group.completions.map((completion) => hasReward(completion) && hasText(completion)) }))
    .filter(({ matches }) => matches.includes(true));
  if (row === null) waiting.reverse();
  const matches = waiting.flatMap(({ matches }) => matches);
  const count = matches.filter(Boolean).length;
  const faded = count < matches.length ? ` The ${counted(matches.length - count, "other")} in these groups are faded.` : "";
  const order = row === null ? "newest first" : "oldest first";
  byId("count").replaceChildren(`${counted(count, "completion")} in ${counted(waiting.length, "group")}, ${order}.${faded}`);
  if (!inSteps.length && run.groups.length) byId("count").append(" This page has no rollouts of these steps. ", nearestStep(firstStep, lastStep));
  byId("history").replaceChildren(...(row === null ? [] : [showRow(row)]));
  byId("groups").replaceChildren();
}

// A step may reuse an earlier one's rollouts, and a long run's page holds only a sample.
function nearestStep(firstStep, lastStep) {
  const distance = ({ step }) => Math.max(firstStep - step, step - lastStep);
  const { step } = run.groups.reduce((best, group) => (distance(group) < distance(best) ? group : best));
  const link = element("button", "link", `Go to step ${step}.`);
  link.onclick = () => view.go({ firstStep: step, lastStep: step, at: "filters" });
  return link;
}

function showNeverSolved() {
  const panel = byId("never-solved");
  panel.hidden = !run.isGame && !run.decidedBy.length;
  const judges = run.decidedBy.length > 1 ? `its row's reward: ${run.decidedBy.join(" or ")}` : run.decidedBy[0];
  const listed = run.neverSolved.length < run.neverSolvedCount ? `; the ${run.neverSolved.length} most tried are listed` : "";
  panel.querySelector("summary").replaceChildren(
    element("b", "", `${run.neverSolvedCount.toLocaleString("en")} of ${counted(run.rowCount, "row")} never solved `),
    element("span", "quiet", (run.isGame ? "no episode was won" : `no completion got ${run.solvedAt} from ${judges}`) + listed),
  );
  const lines = run.neverSolved.map(({ row, question, solution, tries }) =>
    tableRow("td", [["tight", row in run.rows ? rowLink(row, String(row)) : String(row)], ["", question], ["", solution], ["tight", String(tries)]]),
  );
  panel.querySelector("table").replaceChildren(tableRow("th", ["row", "question", "solution", "tries"].map((name) => ["", name])), ...lines);
}

function showRollouts(state) {
  const described = JSON.stringify(["run", "reward", ...FILTERS].map((name) => state[name]));
  if (described !== shownState) showChosen(state);
  shownState = described;
  showUpTo(parseInt(state.listed) || GROUPS_AT_ONCE);
}

function showChosen(state) {
  const chosen = runs.find(({ name }) => name === state.run) ?? runs[0];
  if (chosen !== run) {
    run = chosen;
    field("reward").replaceChildren(...run.rewards.map((name) => new Option(name, name)));
    field("reward").parentElement.hidden = !run.rewards.length;
    byId("sampled").replaceChildren(...run.notes.map((note) => element("p", "", note)));
    showNeverSolved();
  }
  field("run").selectedIndex = runs.indexOf(run);
  field("reward").value = run.rewards.includes(state.reward) ? state.reward : (run.deciding[0] ?? run.rewards[0]);
  // A number that is still being typed, such as "1e", reads as empty and must stay.
  for (const name of FILTERS) if (field(name).value !== (state[name] ?? "")) field(name).value = state[name] ?? "";
  filter(state);
}

// What a click on a curve does.
function openStep(name, firstStep, lastStep) {
  if (runs.some((one) => one.name === name)) view.go({ ...noFilters, run: name, firstStep, lastStep, at: "filters" });
}

field("run").append(...runs.map(({ name }) => new Option(name, name)));
field("run").parentElement.hidden = runs.length < 2;
form.oninput = ({ target }) => view.set({ [target.name]: target.value, listed: "" });
form.onsubmit = (event) => event.preventDefault();
byId("clear").onclick = () => view.go(noFilters);
byId("more").onclick = () => view.set({ listed: byId("groups").childElementCount + GROUPS_AT_ONCE });
view.listeners.push(showRollouts);
