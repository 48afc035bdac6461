const WORK = new Set(["model", "tool"]);

/**
 * A function from a step to where its bar begins and ends, between 0 and 1.
 * Stretches in which no model or tool works are shortened, or a day's wait for a person would flatten all else.
 */
export function timeScale(steps) {
  const endOf = (step) => step.began + (step.seconds ?? 0);
  const changes = steps.flatMap((step) => {
    const works = Number(WORK.has(step.type));
    return [
      [step.began, works],
      [endOf(step), -works],
    ];
  });
  changes.sort(([a], [b]) => a - b);
  let [working, worked] = [0, 0];
  const stretches = changes.map(([at, change], index) => {
    const stretch = { at, length: index ? at - changes[index - 1][0] : 0, isWork: working > 0 };
    working += change;
    worked += stretch.isWork ? stretch.length : 0;
    return stretch;
  });
  const longestPause = Math.max(worked / 10, 0.01);
  const places = new Map();
  let total = 0;
  for (const { at, length, isWork } of stretches)
    places.set(at, (total += isWork ? length : Math.min(length, longestPause)));
  const place = (at) => places.get(at) / (total || 1);
  return (step) => [
    place(step.began),
    step.seconds == null && step.status !== "finished" ? 1 : place(endOf(step)),
  ];
}
