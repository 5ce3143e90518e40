import { leadOf } from '../../limiter/decision.js';
import { type HeaderWriter, resetMsOf, toSeconds } from './header-style.js';

/** These headers have room for one limit: the one that refused, or has the least share left. */
export const legacy: HeaderWriter = {
  descriptions: {
    'X-RateLimit-Limit': 'The tightest limit.',
    'X-RateLimit-Remaining': 'What is left of it.',
    'X-RateLimit-Reset': 'The seconds until it resets.',
  },

  write(ruling, _hasCost, response, set) {
    const lead = leadOf(ruling);
    const verdict = ruling.verdicts[lead];
    set(response, 'x-ratelimit-limit', String(ruling.claims[lead].limit));
    set(response, 'x-ratelimit-remaining', String(verdict.remaining));
    set(response, 'x-ratelimit-reset', String(toSeconds(resetMsOf(verdict))));
  },
};
