// All the time goes to `lookUp`, and most of that to a builtin that has no frame.
const objects = Array.from({ length: 64 }, (_, i) => ({ [`key${i}`]: i, value: i }));

function lookUp() {
  let sum = 0;
  for (let i = 0; i < 1e6; i++) sum += objects[i % 64].value;
  return sum;
}

function caller() {
  for (let i = 0; i < 50; i++) lookUp();
}

caller();
