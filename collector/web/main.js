// Starts the page. An exported file carries its answers, and the live page has null for them.

const embeddedAnswers = JSON.parse(document.getElementById('answers')?.textContent ?? 'null');
new App(embeddedAnswers ? new Snapshot(embeddedAnswers) : new Server()).start();
