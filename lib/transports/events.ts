import type { HttpException } from '@nestjs/common';
import { Observable } from 'rxjs';
import { inBackground } from '../core/background.js';
import { RateLimitException } from '../limiter/rate-limit.exception.js';
import { logger, type LogThrottle } from '../log.js';
import { payloadOf, replyOf } from './error-payload.js';
import { keepInGroup, isKafka } from './kafka.js';
import { takeDelivery } from './rabbitmq.js';

/** Well within Kafka's session timeout. An event that needs longer is held again. */
const LONGEST_HOLD_MS = 10_000;
const OUTAGE_HOLD_MS = 1000;

/** The events that one microservice server holds. */
class Holds {
  isClosing = false;
  readonly releases = new Set<() => void>();

  /** Calls back after `delayMs`, or when the server closes. Returns how to call that off. */
  add(delayMs: number, onRelease: () => void): () => void {
    const cancel = (): void => {
      clearTimeout(timer);
      this.releases.delete(release);
    };
    const release = (): void => {
      cancel();
      onRelease();
    };
    const timer = inBackground(this.isClosing ? 0 : delayMs, release);
    this.releases.add(release);
    return cancel;
  }

  close(): void {
    this.isClosing = true;
    for (const release of this.releases) release();
  }
}

/** A message whose sender expects no reply. */
interface Event {
  readonly server: object;
  /** `Class.method` of each handler that it has reached. */
  readonly handlers: Set<string>;
}

/** By the transporter's context, which is all that an exception filter is given. */
const events = new WeakMap<object, Event>();
const holdsByServer = new WeakMap<object, Holds>();

/** That of the app that started last, since nothing tells which app a server belongs to. */
let throttle: LogThrottle;

export function throttleEventLogWith(appThrottle: LogThrottle): void {
  throttle = appThrottle;
}

function holdsOf(server: object): Holds {
  if (!holdsByServer.has(server)) holdsByServer.set(server, new Holds());
  return holdsByServer.get(server) as Holds;
}

export function noteEvent(server: object, context: unknown): void {
  if (context instanceof Object) events.set(context, { server, handlers: new Set() });
}

/** Returns undefined for a message that is not an event. */
export function handlersOfEvent(context: unknown): Set<string> | undefined {
  return events.get(context as object)?.handlers;
}

export function noteListening(server: object): void {
  holdsByServer.delete(server);
}

/** A server waits for its handlers before it closes, so it must not wait for a hold. */
export function noteClosing(server: object): void {
  holdsOf(server).close();
}

/** Calls back when the server that brought an event starts to close. Returns how to stop watching. */
export function whenClosing(context: unknown, onClosing: () => void): () => void {
  const { isClosing, releases } = holdsOf((events.get(context as object) as Event).server);
  if (isClosing) onClosing();
  releases.add(onClosing);
  return () => releases.delete(onClosing);
}

/**
 * Disposes of a refused event, and logs what became of it. Returns what the exception filter is to
 * return, or undefined for a message that is not an event.
 */
export function refuseEvent(
  exception: HttpException,
  context: unknown,
): Observable<undefined> | undefined {
  const event = events.get(context as object);
  if (!event) return undefined;
  const holds = holdsOf(event.server);
  // Closing may be what ended its wait, so it is not judged now.
  const holdMs = holds.isClosing ? 0 : holdFor(exception);
  const delivery = takeDelivery(context);
  const log = (fate: string): void => logRefusal(event, exception, fate);

  return new Observable((subscriber) => {
    const end = (): void => {
      // Before Nest 12, a stream without a value fails a Kafka event.
      subscriber.next(undefined);
      subscriber.complete();
    };
    if (isKafka(context) && holdMs !== undefined) {
      log('held and handed back');
      // kafkajs delivers a message again if its handler rejects.
      subscriber.add(holds.add(holdMs, () => subscriber.error(replyOf(exception))));
      subscriber.add(keepInGroup(context, (error) => subscriber.error(error)));
    } else if (delivery && holdMs !== undefined) {
      log('held and handed back');
      holds.add(holdMs, () => {
        // Closing the channel hands it back. Sooner than that, it would only come here again.
        if (!holds.isClosing) delivery.requeue();
        end();
      });
    } else {
      log(delivery ? 'rejected' : isKafka(context) ? 'skipped' : 'dropped');
      delivery?.reject();
      end();
    }
  });
}

/** Returns undefined where no wait can help. */
function holdFor(exception: HttpException): number | undefined {
  if (exception.getStatus() === 503) return OUTAGE_HOLD_MS;
  const { retryAfterMs } = payloadOf(exception);
  return retryAfterMs ? Math.min(retryAfterMs, LONGEST_HOLD_MS) : undefined;
}

function logRefusal({ server, handlers }: Event, exception: HttpException, fate: string): void {
  const { isClosing } = holdsOf(server);
  const refused = exception instanceof RateLimitException ? exception.request?.handler : '';
  const handler = refused || [...handlers].join(' or ');
  if (!throttle.allows(`event for ${handler}`)) return;
  const { code, message } = payloadOf(exception);
  const reason = isClosing ? 'the app is closing' : `${code}: ${JSON.stringify(message)}`;
  logger.warn(
    `An event for ${handler} was refused, and is ${fate} (${reason}). ` +
      'Any more in the next minute are not logged.',
  );
}
