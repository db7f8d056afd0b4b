// Optimised code calls the C functions behind these operations directly, without an exit frame.
function power() {
  let sum = 0;
  for (let i = 0; i < 30000; i++) sum += (i + 0.5) ** 1.3;
  return sum;
}

function tangent() {
  let sum = 0;
  for (let i = 0; i < 30000; i++) sum += Math.tan(i);
  return sum;
}

while (process.cpuUsage().user < 400000) {
  for (const work of [power, tangent]) work();
}
