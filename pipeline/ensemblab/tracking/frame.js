// MLflow shows the report in a frame that may not follow `#` links, open a tab or download. So each link gets its
// address in MLflow, which a Ctrl-click opens, and a plain click is answered here.
if (location.protocol === "blob:") {
  const site = new URL(location.pathname).origin + mlflow.prefix;
  const mode = "workflowType=machine_learning";
  const runPage = (id, tab = "") => `${site}/#/experiments/${mlflow.experiment}/runs/${id}${tab}?${mode}`;
  const list = (ids) => encodeURIComponent(JSON.stringify(ids));
  const comparison = (ids) => // MLflow finds `runs` only in the first place
    `${site}/#/compare-runs?runs=${list(ids)}&experiments=${list([mlflow.experiment])}&${mode}`;

  const dialog = document.body.appendChild(document.createElement("dialog"));
  dialog.innerHTML = `<p>To open this file, Ctrl-click or ⌘-click its link, or paste this address in a new tab.</p>
    <input readonly size="60"> <button>Close</button>`;
  dialog.querySelector("button").onclick = () => dialog.close(); // the frame allows no forms

  for (const style of document.querySelectorAll("style")) style.textContent = style.textContent.replaceAll(":target", ".target");
  const reveal = (id) => {
    const target = document.getElementById(id);
    document.querySelector(".target")?.classList.remove("target");
    target?.classList.add("target");
    for (let fold = target?.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
    target?.scrollIntoView();
  };

  for (const link of document.querySelectorAll("a[href]")) {
    const written = link.getAttribute("href");
    if (/^[a-z]+:/.test(written)) continue;
    const basis = link.matches(".number") ? document.getElementById(written.slice(1)).innerHTML : "";
    const names = new Set(basis.match(/(?<= runs\/)[^\s,<]+/g));
    const ids = [...names].filter((name) => Object.hasOwn(mlflow.runs, name)).map((name) => mlflow.runs[name]);
    if (ids.length) link.href = ids.length > 1 ? comparison(ids) : runPage(ids[0]);
    else if (!written.startsWith("#")) link.href = runPage(mlflow.report, `/artifacts/${written}`);
    link.addEventListener("click", (event) => {
      if ((event.ctrlKey || event.metaKey || event.shiftKey) && link.href.startsWith(site)) return;
      event.preventDefault();
      if (written.startsWith("#")) return reveal(decodeURIComponent(written.slice(1)));
      dialog.showModal();
      Object.assign(dialog.querySelector("input"), { value: link.href }).select();
    });
  }
}
