// The server holds all state. The page moves on only when it has confirmed a vote.

const byId = (id) => document.getElementById(id);
const token = document.querySelector("meta[name=token]").content;
const EDIT_KEYS = ["e", "f"];

let state = null;
let rater = sessionStorage.getItem("rater");
let busy = false;
let raw = false;

async function send(route, body = {}) {
  if (busy) return;
  busy = true;
  try {
    const response = await fetch(route, {
      method: "POST",
      headers: { Authorization: `Bearer ${token}`, "Content-Type": "application/json" },
      body: JSON.stringify({ rater, ...body }),
    });
    const answer = await response.json();
    if (response.ok) return show(answer);
    busy = false;
    if (response.status === 409) await send("next");
    if (response.status === 422 && route === "next") askForName();
    warn(response.status === 401 ? "The server was restarted, so nothing was saved. Reload the page." : answer.detail);
  } catch {
    warn("The server does not answer, so this may not be saved. Start it again, and reload the page.");
  } finally {
    busy = false;
  }
}

function warn(text) {
  byId("problem").textContent = text;
  byId("problem").hidden = !text;
}

function showOnly(id) {
  for (const view of ["welcome", "task", "finished"]) byId(view).hidden = view !== id;
  byId("actions").hidden = byId("rater").hidden = id === "welcome";
}

function askForName() {
  state = null;
  showOnly("welcome");
  byId("name").value = localStorage.getItem("rater") ?? "";
  byId("name").focus();
  byId("name").select();
}

function show(next) {
  state = next;
  warn("");
  showOnly(state.task ? "task" : "finished");
  showProgress(state.progress);
  for (const button of document.querySelectorAll("[data-choice]")) {
    button.hidden = !state.choices.includes(button.dataset.choice);
    button.disabled = !state.task;
  }
  byId("undo").disabled = !state.can_undo;
  byId("task").dataset.key = state.task?.key ?? "";
  if (!state.task) return;
  showTask();
  // Of a long conversation, the last turn is the one that the completions answer.
  const last = byId("conversation").lastElementChild;
  scrollTo(0, 0);
  if (last && last.getBoundingClientRect().top > innerHeight / 2) last.scrollIntoView();
}

function showProgress({ labelled, total, raters, shared, rater_agreement, alpha }) {
  const own = Object.hasOwn(raters, state.rater) ? raters[state.rater] : 0;
  byId("bar").value = labelled / total;
  byId("progress").textContent = `${labelled.toLocaleString()} of ${total.toLocaleString()}, ${own} by you`;
  byId("rater").textContent = state.rater;
  const beyondChance = alpha == null ? "" : ` (\u03b1 ${alpha.toFixed(2)})`;
  byId("agreement").textContent = shared
    ? `${Object.keys(raters).length} people agree ${Math.round(100 * rater_agreement)}% on ${shared} shared${beyondChance}`
    : "";
}

function showTask() {
  byId("conversation").replaceChildren(...state.task.conversation.map((turn) => turnOf(turn, true)));
  byId("completions").replaceChildren(...state.task.completions.map(cardOf));
}

function turnOf({ role, text, html }, named) {
  const turn = document.createElement("div");
  turn.className = "turn";
  turn.dataset.role = role;
  if (named) turn.appendChild(document.createElement("h3")).textContent = role;
  const body = turn.appendChild(document.createElement("div"));
  body.className = raw || html === undefined ? "text raw" : "text";
  if (raw || html === undefined) body.textContent = text;
  else body.innerHTML = html; // the server has escaped it, and the page's policy lets no inline script run
  followDirection(body);
  return turn;
}

function followDirection(text) {
  for (const block of text.querySelectorAll(":scope > :not(pre)")) block.dir = "auto";
}

function cardOf({ turns, editable, truncated }, place, all) {
  const card = byId("card").content.firstElementChild.cloneNode(true);
  const [button, editor, body] = ["button", "textarea", ".turns"].map((part) => card.querySelector(part));
  const name = all.length > 1 ? "AB"[place] : "Completion";
  const edits = state.task.edits;
  const fill = () => {
    const edited = edits[place] !== null;
    const shown = edited ? [{ role: "assistant", text: edits[place] }] : turns;
    body.replaceChildren(...shown.map((turn) => turnOf(turn, shown.length > 1 || turn.role !== "assistant")));
    body.hidden = !editor.hidden;
    card.querySelector("small").textContent = edited ? "edited" : truncated ? "cut off by its token budget" : "";
    button.querySelector("kbd").textContent = editor.hidden ? EDIT_KEYS[place].toUpperCase() : "Esc";
    button.querySelector("span").textContent = editor.hidden ? "Edit" : "Done";
  };
  card.querySelector(".name").textContent = name;
  editor.ariaLabel = `Edit ${name}`;
  button.hidden = !editable;
  button.dataset.key = EDIT_KEYS[place];
  button.onclick = () => {
    editor.hidden = !editor.hidden;
    editor.value = edits[place] ?? turns[0].text;
    fill();
    if (!editor.hidden) editor.focus();
  };
  editor.oninput = () => {
    edits[place] = editor.value === turns[0].text ? null : editor.value;
  };
  editor.onkeydown = (event) => {
    if (event.key === "Escape" && !event.isComposing) button.click();
  };
  fill();
  return card;
}

const hasEdits = () => state?.task?.edits.some((edit) => edit !== null);

for (const button of document.querySelectorAll("[data-choice]")) {
  button.onclick = () => {
    const choice = button.dataset.choice;
    if (choice === "skip" && hasEdits() && !confirm("Skip it, and lose your edit?")) return;
    button.blur(); // or the space bar would vote again, instead of scrolling
    send("vote", { task: state.task.key, choice, edits: state.task.edits });
  };
}

byId("undo").onclick = () => {
  byId("undo").blur();
  if (!hasEdits() || confirm("Go back, and lose your edit?")) send("undo");
};

byId("raw").onclick = () => {
  byId("raw").ariaPressed = raw = !raw;
  if (state.task) showTask();
};

byId("rater").onclick = askForName;

byId("welcome").onsubmit = (event) => {
  event.preventDefault();
  rater = byId("name").value.trim();
  for (const storage of [sessionStorage, localStorage]) storage.setItem("rater", rater);
  byId("name").blur();
  send("next");
};

addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("input, textarea:not([hidden])");
  if (!state || isTyping || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  // On a keyboard without Latin letters, the key's place counts.
  const isLatin = /^[ -~]$/.test(event.key);
  const key = (isLatin ? event.key : event.code.replace("Key", "")).toLowerCase();
  const button = [...document.querySelectorAll("button[data-key]")].find((own) => own.dataset.key === key);
  if (!button?.checkVisibility()) return;
  event.preventDefault();
  button.click();
});

addEventListener("beforeunload", (event) => hasEdits() && event.preventDefault());

followDirection(document.querySelector("#rubric .text"));
if (rater) send("next");
else askForName();
