export function inModule(next) {
  return next() + 1;
}
