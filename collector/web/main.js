// Starts the page. An exported file has its reports embedded, and the live page has null there.

const embeddedReports = JSON.parse(document.getElementById('reports')?.textContent ?? 'null');
new App(embeddedReports ? new Snapshot(embeddedReports) : new Server()).start();
