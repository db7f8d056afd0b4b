// Starts the page. An exported file has its reports embedded, and the live page has null there.

const embeddedReports = JSON.parse(document.getElementById('reports')?.textContent ?? 'null');
const exportedFile = embeddedReports && new ExportedFile(embeddedReports);
if (embeddedReports?.is_inverted && !location.hash) location.replace('#invert=1');
const app = new App(exportedFile || new Server());
if (exportedFile) app.main.prepend(exportedFile.describeSelection());
app.start();
