// Added to MLflow's page by `ensemblab ui`. After Back or a reload, MLflow takes its mode, columns and charts from
// the browser's storage and not from the link. So they are put there, beside any that the user has chosen.
function rememberView() {
  if (location.hash.includes("workflowType=machine_learning")) localStorage["mlflow.workflowType_v1"] = '"machine_learning"';
  const link = /^#\/experiments\/(\d+)\/runs\?.*viewStateShareKey=(runs|accuracy|kl|sweep-[\w.-]+)(&|$)/;
  const [, experiment, name] = location.hash.match(link) ?? [];
  if (!name) return;
  const request = new XMLHttpRequest();
  request.open("GET", `ajax-api/2.0/mlflow/experiments/get?experiment_id=${experiment}`, false); // before MLflow draws
  request.send();
  const tag = JSON.parse(request.responseText).experiment?.tags?.find(({ key }) => key === `mlflow.sharedViewState.${name}`);
  if (!tag) return;
  const key = `MLflowLocalStorage-1.1-ExperimentPage-["${experiment}"]-ReactComponentState`;
  const saved = JSON.parse(localStorage[key] ?? "{}");
  const view = { groupBy: null, chartsSearchFilter: "", runListHidden: false, ...JSON.parse(JSON.parse(tag.value).state) };
  for (const list of ["selectedColumns", "compareRunCharts", "compareRunSections"].filter((each) => view[each])) {
    const all = [...view[list], ...(saved[list] ?? [])];
    view[list] = [...new Map(all.map((item) => [item.uuid ?? item, item])).values()];
  }
  localStorage[key] = JSON.stringify({ ...saved, ...view });
}
addEventListener("popstate", rememberView);
rememberView();
