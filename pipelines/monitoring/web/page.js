// Polls /api/state, and updates the cards in place, so that loops keep playing. All data is set as text, never as HTML.

const POLL_INTERVAL_MS = 2000;
const REQUEST_TIMEOUT_MS = 8000;
const LOOP_FRAME_MS = 350;
const LOOP_HOLD_FRAME_COUNT = 3;
const TOAST_MS = 4000;
// A click this soon after a new alarm has pushed the cards down was probably meant for another card.
const LAYOUT_SETTLE_MS = 700;
const ALARM_PAGE_SIZE = 24;
// A time below this is an offset in a video.
const MIN_UNIX_TIME_S = 1e8;

const ALARM_BADGES = {
  none: ["To review", "alarm"],
  fire: ["Fire", "alarm"],
  false: ["False alarm", "muted"],
  ignored: ["Region ignored", "muted"],
};
const REVIEWS = {
  none: { verdict: null },
  fire: { verdict: "fire" },
  false: { verdict: "false" },
  ignored: { verdict: "false", is_ignored: true },
};
// In the order that the page lists cameras.
const CAMERA_BADGES = {
  smoke: ["Smoke?", "alarm"],
  dead: ["Down", "warning"],
  waiting: ["Waiting", "muted"],
  watching: ["Live", "good"],
  dark: ["Dark", "muted"],
};

const getElement = (id) => document.getElementById(id);
const cloneTemplate = (id) => getElement(id).content.firstElementChild.cloneNode(true);
// Relative to the page, without any credentials in its address, which fetch() rejects.
const resolveUrl = (path) => new URL(path, location.origin + location.pathname).href;

const alarmCards = new Map();
const cameraCards = new Map();
let alarmCount = ALARM_PAGE_SIZE;
let latestRequestNumber = 0;
let newAlarmShownAtMs = -Infinity;
let toastTimer;

function formatDuration(seconds) {
  if (seconds < 60) return `${Math.round(seconds)} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  if (seconds < 172800) return `${Math.round(seconds / 3600)} h`;
  return `${Math.round(seconds / 86400)} days`;
}

function formatAge(timeS, nowS) {
  return timeS < MIN_UNIX_TIME_S ? `at ${formatDuration(timeS)}` : `${formatDuration(Math.max(nowS - timeS, 0))} ago`;
}

function formatDate(timeS) {
  if (timeS < MIN_UNIX_TIME_S) return "Video";
  return new Date(timeS * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
}

function setBadge(element, text, tone) {
  element.textContent = text;
  element.dataset.tone = tone;
}

function showToast(text) {
  const toast = getElement("toast");
  toast.textContent = text;
  toast.hidden = false;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.hidden = true), TOAST_MS);
}

async function postJson(path, body) {
  try {
    const response = await fetch(resolveUrl(path), {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify(body),
      signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
    });
    if (!response.ok) showToast(`Failed: ${await response.text()}`);
    await refreshPage();
    return response.ok;
  } catch {
    showToast("Failed: no connection to watch");
    return false;
  }
}

const visibilityObserver = new IntersectionObserver((entries) => {
  for (const entry of entries) alarmCards.get(entry.target.dataset.id)?.setVisible(entry.isIntersecting);
});

class AlarmCard {
  element = cloneTemplate("alarm-template");
  slider = this.element.querySelector("input");
  canvas = this.element.querySelector("canvas");
  strip = null;
  isVisible = false;
  position = 0;

  constructor(alarm) {
    this.element.dataset.id = alarm.id;
    this.element.querySelector("h3").textContent = alarm.camera;
    this.canvas.ariaLabel = `Zoomed loop of the minutes before the alarm on ${alarm.camera}`;
    this.element.querySelector(".picture").href = `api/alarms/${alarm.id}/picture`;
    this.element.querySelector(".play").onclick = () => this.setPlaying(!this.isPlaying);
    this.slider.oninput = () => {
      this.setPlaying(false);
      this.position = Number(this.slider.value);
      this.drawFrame();
    };
    for (const button of this.element.querySelectorAll(".verdicts button")) {
      button.onclick = () => {
        if (performance.now() - newAlarmShownAtMs < LAYOUT_SETTLE_MS) {
          showToast("A new alarm moved the list. Please choose again.");
          return;
        }
        const choice = button.ariaPressed === "true" ? "none" : button.dataset.choice;
        postJson(`api/alarms/${alarm.id}/review`, REVIEWS[choice]);
      };
    }
    this.position = alarm.clip_times_s.length - 1;
    this.setPlaying(!matchMedia("(prefers-reduced-motion: reduce)").matches);
    visibilityObserver.observe(this.element);
  }

  update(alarm, nowS) {
    this.alarm = alarm;
    const choice = alarm.is_ignored ? "ignored" : (alarm.verdict ?? "none");
    const hasClip = alarm.clip_times_s.length > 0;
    this.element.dataset.choice = choice;
    setBadge(this.element.querySelector(".badge"), ...ALARM_BADGES[choice]);
    const details = [formatAge(alarm.time_s, nowS), formatDate(alarm.time_s), `score ${alarm.score.toFixed(2)}`];
    this.element.querySelector(".detail").textContent = details.join(" · ") + (hasClip ? "" : " · no clip");
    for (const selector of [".loop", ".play", "input"]) this.element.querySelector(selector).hidden = !hasClip;
    this.element.querySelector(".picture").hidden = alarm.picture_name === null;
    this.slider.max = alarm.clip_times_s.length - 1;
    for (const button of this.element.querySelectorAll(".verdicts button")) {
      button.ariaPressed = String(button.dataset.choice === choice);
    }
  }

  setPlaying(isPlaying) {
    this.isPlaying = isPlaying;
    this.element.querySelector(".play").textContent = isPlaying ? "Pause" : "Play";
  }

  setVisible(isVisible) {
    this.isVisible = isVisible;
    if (!isVisible || this.strip || !this.alarm.clip_times_s.length) return;
    this.strip = new Image();
    this.strip.onload = () => this.drawFrame();
    this.strip.onerror = () => (this.strip = null);
    this.strip.src = `api/alarms/${this.alarm.id}/strip`;
  }

  advanceLoop() {
    if (!this.isPlaying || !this.isVisible || !this.strip?.naturalWidth) return;
    this.position = (this.position + 1) % (this.alarm.clip_times_s.length + LOOP_HOLD_FRAME_COUNT);
    this.drawFrame();
  }

  drawFrame() {
    const times = this.alarm.clip_times_s;
    if (!this.strip?.naturalWidth || !times.length) return;
    const index = Math.min(this.position, times.length - 1);
    const width = (this.canvas.width = this.strip.naturalWidth);
    const height = (this.canvas.height = this.strip.naturalHeight / times.length);
    const context = this.canvas.getContext("2d");
    context.drawImage(this.strip, 0, -index * height);

    const [left, top, right] = this.alarm.zoom_box;
    const side = right - left;
    const [x0, y0, x1, y1] = this.alarm.frame_box;
    const isAlarmFrame = index === times.length - 1;
    context.strokeStyle = isAlarmFrame ? "#ff3c32" : "#ffffff90";
    context.lineWidth = isAlarmFrame ? 3 : 1.5;
    const scaleX = width / side;
    const scaleY = height / side;
    context.strokeRect((x0 - left) * scaleX, (y0 - top) * scaleY, (x1 - x0) * scaleX, (y1 - y0) * scaleY);

    this.slider.value = index;
    const label = isAlarmFrame ? "Alarm" : `${formatDuration(times.at(-1) - times[index])} before`;
    this.element.querySelector(".loop-time").textContent = label;
  }
}

class CameraCard {
  element = cloneTemplate("camera-template");
  regionsJson = "";

  constructor(camera) {
    this.element.querySelector("h3").textContent = camera.name;
    this.element.querySelector("img").alt = `Latest frame of ${camera.name}`;
  }

  update(camera, nowS) {
    const hasFrame = camera.frame_time_s !== null;
    const image = this.element.querySelector("img");
    this.element.dataset.state = camera.state;
    setBadge(this.element.querySelector(".badge"), ...CAMERA_BADGES[camera.state]);
    image.hidden = !hasFrame;
    this.element.querySelector(".no-frame").hidden = hasFrame;
    const url = `api/frame?${new URLSearchParams({ camera: camera.name, time: camera.frame_time_s })}`;
    if (hasFrame && image.getAttribute("src") !== url) {
      image.src = url;
      this.element.querySelector(".thumbnail").href = `${url}&full`;
    }

    const lines = hasFrame ? [`Frame ${formatAge(camera.frame_time_s, nowS)}`] : [];
    if (["watching", "smoke"].includes(camera.state)) {
      lines.push(`Score ${camera.score.toFixed(2)} ${camera.state === "smoke" ? ">" : "≤"} ${camera.threshold.toFixed(2)}`);
    }
    if (camera.state === "dark") lines.push("Too dark to judge");
    this.element.querySelector(".detail").textContent = lines.join("\n");
    this.element.querySelector(".cause").textContent = camera.cause ?? (camera.state === "dead" ? "No new frame" : "");
    this.updateRegions(camera);
  }

  updateRegions(camera) {
    const regionsJson = JSON.stringify([camera.configured_regions, camera.ignored_alarms]);
    if (regionsJson === this.regionsJson) return;
    this.regionsJson = regionsJson;

    const visibleBoxes = camera.ignored_alarms.filter((alarm) => alarm.is_in_view).map((alarm) => alarm.box);
    const outlines = [...camera.configured_regions, ...visibleBoxes].map(([x0, y0, x1, y1]) => {
      const outline = document.createElement("span");
      outline.style.inset = [y0, 1 - x1, 1 - y1, x0].map((fraction) => `${100 * fraction}%`).join(" ");
      return outline;
    });
    this.element.querySelector(".regions").replaceChildren(...outlines);

    const buttons = camera.ignored_alarms.map((alarm, index) => {
      const button = document.createElement("button");
      button.textContent = camera.ignored_alarms.length > 1 ? `Restore region ${index + 1}` : "Restore region";
      button.onclick = () => postJson(`api/alarms/${alarm.id}/review`, REVIEWS.false);
      return button;
    });
    this.element.querySelector(".ignored").replaceChildren(...buttons);
  }
}

function renderCards(container, cards, CardClass, items, getKey, nowS) {
  const keys = new Set(items.map(getKey));
  for (const [key, card] of cards) {
    if (keys.has(key)) continue;
    visibilityObserver.unobserve(card.element);
    card.element.remove();
    cards.delete(key);
  }
  items.forEach((item, index) => {
    if (!cards.has(getKey(item))) cards.set(getKey(item), new CardClass(item));
    const card = cards.get(getKey(item));
    card.update(item, nowS);
    if (container.children[index] !== card.element) container.insertBefore(card.element, container.children[index]);
  });
}

function renderState(state) {
  const unreviewedCount = state.unreviewed_count;
  const deadCount = state.cameras.filter((camera) => camera.state === "dead").length;
  document.title = unreviewedCount ? `(${unreviewedCount}) Plumeforge` : "Plumeforge";
  const alarmSummary = unreviewedCount ? [`${unreviewedCount} to review`, "alarm"] : ["None to review", "good"];
  const cameraCount = state.cameras.length;
  const cameraSummary = deadCount ? [`${deadCount} of ${cameraCount} down`, "warning"] : [`${cameraCount} up`, "good"];
  setBadge(getElement("alarm-summary"), ...alarmSummary);
  setBadge(getElement("camera-summary"), ...cameraSummary);

  const warnings = state.warnings.map((text) => Object.assign(document.createElement("li"), { textContent: text }));
  if (getElement("warnings").textContent !== state.warnings.join("")) getElement("warnings").replaceChildren(...warnings);

  if (alarmCards.size && state.alarms.length && !alarmCards.has(state.alarms[0].id)) newAlarmShownAtMs = performance.now();
  renderCards(getElement("alarm-list"), alarmCards, AlarmCard, state.alarms, (alarm) => alarm.id, state.now_s);
  getElement("no-alarms").hidden = state.alarms.length > 0;
  getElement("no-alarms").textContent = getElement("only-unreviewed").checked ? "No alarm to review." : "No alarms.";
  getElement("more-alarms").hidden = !state.has_more_alarms;

  const search = getElement("camera-search").value.trim().toLowerCase();
  const getRank = (camera) => Object.keys(CAMERA_BADGES).indexOf(camera.state);
  const cameras = state.cameras
    .filter((camera) => camera.name.toLowerCase().includes(search))
    .sort((a, b) => getRank(a) - getRank(b) || a.name.localeCompare(b.name, undefined, { numeric: true }));
  renderCards(getElement("camera-list"), cameraCards, CameraCard, cameras, (camera) => camera.name, state.now_s);
  getElement("test-alarm").hidden = !state.has_destinations;
  getElement("backlog").textContent = state.backlog_count ? `${state.backlog_count.toLocaleString()} older frames to judge` : "";
}

async function refreshPage() {
  const requestNumber = ++latestRequestNumber;
  const query = `count=${alarmCount}${getElement("only-unreviewed").checked ? "&unreviewed" : ""}`;
  let state = null;
  try {
    const response = await fetch(resolveUrl(`api/state?${query}`), { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
    if (response.ok) state = await response.json();
  } catch {
    // Reported below, as an error status is.
  }
  if (requestNumber !== latestRequestNumber) return;
  getElement("connection").hidden = state !== null;
  if (state === null) document.title = "Offline: Plumeforge";
  else renderState(state);
}

async function pollState() {
  try {
    await refreshPage();
  } finally {
    setTimeout(pollState, POLL_INTERVAL_MS);
  }
}

getElement("only-unreviewed").onchange = refreshPage;
getElement("camera-search").oninput = refreshPage;
getElement("more-alarms").onclick = () => {
  alarmCount += ALARM_PAGE_SIZE;
  refreshPage();
};
getElement("test-alarm").onclick = async () => {
  if (await postJson("api/test-alarm", {})) showToast("A test alarm is on its way.");
};
setInterval(() => alarmCards.forEach((card) => card.advanceLoop()), LOOP_FRAME_MS);
pollState();
