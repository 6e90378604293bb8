// Adds dropping and a progress bar to the upload forms, which also work without it.
"use strict";

for (const form of document.querySelectorAll("form.upload")) {
  const [drop, input, shards, button, working, bar, status, alert] = [
    ".drop", "[type=file]", "[data-shards]", "button", ".working", "progress", ".working span", ".alert",
  ].map((selector) => form.querySelector(selector));
  const megabytes = (bytes) => `${(bytes / 2 ** 20).toLocaleString("en", { maximumFractionDigits: 1 })} MiB`;

  const show = (isBusy, problem) => {
    button.disabled = isBusy;
    working.hidden = !isBusy;
    alert.hidden = !problem;
    alert.textContent = problem;
  };
  const chosen = () => {
    if (shards) shards.parentElement.hidden = input.files.length < 2;
    show(button.disabled, "");
  };

  input.addEventListener("change", chosen);
  // On the whole page, since a browser would leave it for a file that misses the box.
  document.addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    drop.classList.add("over");
  });
  document.addEventListener("dragleave", () => drop.classList.remove("over"));
  document.addEventListener("drop", (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    drop.classList.remove("over");
    input.files = event.dataTransfer.files;
    chosen();
    (form.elements.note ?? button).focus();
  });

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const size = [...input.files].reduce((sum, file) => sum + file.size, 0);
    if (!input.files.length) return show(false, "Choose or drop a file first.");
    if (size > Number(form.dataset.limit)) {
      return show(false, `That is ${megabytes(size)}, and the limit is ${megabytes(form.dataset.limit)}.`);
    }
    input.name = shards?.checked ? "shards" : "files";

    const request = new XMLHttpRequest();
    request.upload.onprogress = ({ loaded, total }) => {
      bar.value = loaded / total;
      status.textContent = `Uploading: ${megabytes(loaded)} of ${megabytes(total)}`;
    };
    request.upload.onload = () => {
      bar.removeAttribute("value");
      status.textContent = form.dataset.busy;
    };
    request.onload = () => {
      if (request.status < 300) {
        form.reset();
        location.reload();
      } else {
        show(false, request.response?.detail ?? `The tracer answered with status ${request.status}.`);
      }
    };
    request.onerror = () => show(false, "The upload was broken off. Reload the page to see what was kept.");
    request.open("POST", form.action);
    request.responseType = "json";
    request.setRequestHeader("Accept", "application/json");
    bar.value = 0;
    status.textContent = "Uploading…";
    show(true, "");
    request.send(new FormData(form));
  });
}
