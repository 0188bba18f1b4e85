// MLflow's frame may not follow `#` links, open a tab or download, so a click is answered here.
// Each link also gets its address in MLflow, which the browser's own "open in new tab" follows.
if (location.protocol === "blob:") {
  const site = new URL(location.pathname).origin + mlflow.prefix;
  const kind = "workflowType=machine_learning";
  const runPage = (id, tab = "") => `${site}/#/experiments/${mlflow.experiment}/runs/${id}${tab}?${kind}`;
  const list = (ids) => encodeURIComponent(JSON.stringify(ids));
  const comparison = (ids) => // MLflow finds `runs` only in the first place
    `${site}/#/compare-runs?runs=${list(ids)}&experiments=${list([mlflow.experiment])}&${kind}`;
  const make = (tag, properties, ...children) => {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children);
    return element;
  };

  const modified = (event) => event.ctrlKey || event.metaKey || event.shiftKey;
  const dialog = document.body.appendChild(make("dialog", { style: "width: 46rem; max-width: 85vw; border: 1px solid" }));
  dialog.onclick = (event) => {
    const link = event.target.closest("a");
    if (!link || modified(event)) return;
    event.preventDefault(); // MLflow cannot run inside its own frame
    Object.assign(dialog.querySelector("input"), { value: link.href }).select();
  };
  const show = (title, address, ...content) => {
    dialog.replaceChildren(
      make("button", { style: "float: right", onclick: () => dialog.close() }, "Close"),
      make("b", {}, title),
      make("p", {}, "Ctrl-click or ⌘-click a link to ", make("a", { href: address }, "open it in MLflow"), ", or paste its address in a new tab:"),
      make("input", { value: address, readOnly: true, style: "width: 98%", onfocus: (event) => event.target.select() }),
      ...content,
    );
    dialog.showModal();
  };

  const reveal = (id) => {
    const target = document.getElementById(id);
    for (let fold = target?.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
    target?.scrollIntoView();
  };

  const showRuns = (names, address) => {
    const rows = [...document.querySelectorAll("#runs tbody tr")];
    const table = make("table", { style: "margin-top: 1rem" });
    table.append(...[...document.querySelectorAll("#runs thead")].slice(0, 1).map((head) => head.cloneNode(true)));
    for (const name of names) {
      const found = rows.find((row) => row.cells[0].textContent.trim() === name);
      const row = table.appendChild(found?.cloneNode(true) ?? make("tr", {}, make("td")));
      row.removeAttribute("id");
      row.cells[0].replaceChildren(make("a", { href: runPage(mlflow.runs[name]), style: "color: #00598c" }, name));
    }
    show("The runs behind this number", address, make("div", { style: "overflow-x: auto; font-size: .8rem" }, table));
  };

  const showFile = (name, address) => {
    const picture = encodeURIComponent(name.replace(/\.pdf$/, ".png")); // the frame can show no PDF
    const src = `${site}/get-artifact?run_uuid=${mlflow.report}&path=${picture}`;
    const text = mlflow.files[name];
    show(name, address, text === null ? make("img", { src, alt: name }) : make("pre", { style: "overflow: auto" }, text));
  };

  for (const link of document.querySelectorAll("a[href], a[data-runs]")) {
    const written = link.getAttribute("href") ?? "#";
    const target = /^[a-z]+:/.test(written) ? "" : decodeURIComponent(written);
    const names = (link.dataset.runs ?? "").split(" ").filter((name) => Object.hasOwn(mlflow.runs, name));
    let answer;
    if (names.length) {
      const ids = names.map((name) => mlflow.runs[name]);
      link.href = ids.length > 1 ? comparison(ids) : runPage(ids[0]);
      answer = () => showRuns(names, link.href);
    } else if (Object.hasOwn(mlflow.files, target)) {
      link.href = runPage(mlflow.report, `/artifacts/${written}`);
      answer = () => showFile(target, link.href);
    } else if (target.startsWith("#")) {
      answer = () => reveal(target.slice(1));
    } else continue;
    link.addEventListener("click", (event) => {
      if (modified(event) && !link.href.startsWith("blob:")) return;
      event.preventDefault();
      answer();
    });
  }
}
