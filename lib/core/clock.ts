/** Gives the time in whole milliseconds. */
export type Clock = () => number;

const origin = performance.timeOrigin;

/** Unix time that only runs forward, so a step of the system clock neither grants nor locks. */
export const steadyClock: Clock = () => Math.floor(origin + performance.now());
