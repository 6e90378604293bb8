// Sends forms without leaving the page, so that nothing typed or chosen is lost. They also work without it.
"use strict";

const FORMS = "main form[method=post]";
const TEXTS = `${FORMS} input:not([type])`;
const megabytes = (bytes) => `${(bytes / 2 ** 20).toLocaleString("en", { maximumFractionDigits: 1 })} MiB`;
const element = (tag, properties) => Object.assign(document.createElement(tag), properties);
const uploadForm = () => document.querySelector("form.upload");
const draftKey = (input) => `${input.form.getAttribute("action")} ${input.name}`;

// Each is a file or a folder: its name, and its files with their paths.
let chosen = [];

function restoreDrafts() {
  for (const input of document.querySelectorAll(TEXTS)) {
    input.value = sessionStorage.getItem(draftKey(input)) ?? "";
    if (input.value) input.closest("details")?.setAttribute("open", "");
  }
  document.querySelector(".pickers [hidden]")?.removeAttribute("hidden");
}

function complain(form, ...words) {
  form.querySelector(".alert")?.remove();
  if (words.length) form.appendChild(element("p", { className: "alert", role: "alert" })).append(...words);
}

function listChosen(items) {
  chosen = items;
  const rows = chosen.map((item) => {
    const remove = element("button", { type: "button", className: "link", textContent: "Remove" });
    remove.onclick = () => listChosen(chosen.filter((other) => other !== item));
    const row = element("li");
    row.append(element("bdi", { textContent: item.name }), remove);
    return row;
  });
  uploadForm()?.querySelector(".chosen").replaceChildren(...rows);
}

const looseFile = (file) => ({ name: file.name, files: [[file.name, file]] });

function folder(name, files) {
  const wanted = new RegExp(uploadForm().dataset.wanted);
  return { name, isFolder: true, files: files.filter(([path]) => wanted.test(path) && !path.includes("/.git/")) };
}

async function filesIn(entry) {
  if (entry.isFile) return [[entry.fullPath.slice(1), await new Promise((...ends) => entry.file(...ends))]];
  const reader = entry.createReader();
  const files = [];
  for (let batch; (batch = await new Promise((...ends) => reader.readEntries(...ends))).length; ) {
    for (const each of batch) files.push(...(await filesIn(each)));
  }
  return files;
}

function choose(items) {
  complain(uploadForm());
  listChosen([...chosen, ...items]);
}

function send(form, body) {
  const request = new XMLHttpRequest();
  const [bar, status] = [form.querySelector("progress"), form.querySelector(".working span")];
  if (bar) {
    request.upload.onprogress = ({ loaded, total }) => {
      bar.value = loaded / total;
      status.textContent = `Uploading: ${megabytes(loaded)} of ${megabytes(total)}`;
    };
    request.upload.onload = () => {
      bar.removeAttribute("value");
      status.textContent = form.dataset.busy;
    };
  }
  request.open("POST", form.getAttribute("action"));
  request.responseType = "document";
  request.setRequestHeader("Accept", "text/html");
  return new Promise((resolve, reject) => {
    [request.onload, request.onerror] = [() => resolve(request), reject];
    request.send(body);
  });
}

function show({ response, responseURL }) {
  const [main, kept] = [response.querySelector("main"), uploadForm()];
  if (new URL(responseURL).pathname !== location.pathname || response.querySelector("[http-equiv=refresh]")) {
    return location.assign(responseURL);
  }
  if (kept) main.querySelector("form.upload")?.replaceWith(kept);
  document.querySelector("main").replaceWith(main);
  document.title = response.title;
  restoreDrafts();
  main.querySelector(".news")?.scrollIntoView({ block: "center" });
}

async function submit(form) {
  const items = form === uploadForm() ? chosen : [];
  const fields = [...new FormData(form)].filter(([, value]) => typeof value === "string");
  const body = form === uploadForm() ? new FormData() : new URLSearchParams();
  let size = 0;
  for (const field of fields) body.append(...field);
  for (const [number, { files, isFolder }] of items.entries()) {
    for (const [path, file] of files) {
      body.append(isFolder ? `shards-${number}` : "files", file, path);
      size += file.size;
    }
  }
  if (form === uploadForm() && !items.length) return complain(form, "Choose or drop a file first.");
  if (size > Number(form.dataset.limit)) {
    return complain(form, `That is ${megabytes(size)}, and the limit is ${megabytes(form.dataset.limit)}.`);
  }
  // A refusal in mid-upload would look like a broken connection.
  if ((await fetch("/forms.js")).status === 401) {
    const link = element("a", { href: "/login", target: "_blank", textContent: "Log in again in a new tab" });
    return complain(form, "You are no longer logged in, so nothing was sent. ", link, ", and then try again here.");
  }
  const answer = await send(form, body);
  if (answer.status >= 400 || !answer.response) {
    const cause = answer.response?.querySelector("main .alert")?.textContent;
    return complain(form, cause ?? `The tracer did not answer (status ${answer.status}). Try again.`);
  }
  for (const [name, value] of fields) {
    const key = draftKey({ form, name });
    if (sessionStorage.getItem(key) === value) sessionStorage.removeItem(key);
  }
  listChosen(chosen.filter((item) => !items.includes(item)));
  show(answer);
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.matches(FORMS) || form.matches(".login")) return;
  event.preventDefault();
  const [button, working] = [form.querySelector("button:not([type])"), form.querySelector(".working") ?? {}];
  [button.disabled, working.hidden] = [true, false];
  complain(form);
  try {
    await submit(form);
  } catch {
    complain(form, "The tracer could not be reached. What you typed and chose is still here: try again.");
  }
  [button.disabled, working.hidden] = [false, true];
});

document.addEventListener("input", ({ target }) => {
  if (target.matches(TEXTS) && !target.form.matches(".login")) sessionStorage.setItem(draftKey(target), target.value);
});

document.addEventListener("change", ({ target }) => {
  if (target.type !== "file" || !target.files.length) return;
  const files = [...target.files];
  const paths = files.map((file) => [file.webkitRelativePath, file]);
  choose(target.name === "files" ? files.map(looseFile) : [folder(paths[0][0].split("/")[0], paths)]);
  target.value = "";
});

// On the whole page, since a browser would leave it for a file that misses the box.
for (const kind of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(kind, async (event) => {
    if (!uploadForm() || !event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    uploadForm().querySelector(".drop").classList.toggle("over", kind === "dragover");
    if (kind !== "drop") return;
    const dropped = [...event.dataTransfer.items]
      .filter((item) => item.kind === "file")
      .map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
    for (const [entry, file] of dropped) {
      choose([entry?.isDirectory ? folder(entry.name, await filesIn(entry)) : looseFile(file)]);
    }
  });
}

if (!document.querySelector(".login")) restoreDrafts();
