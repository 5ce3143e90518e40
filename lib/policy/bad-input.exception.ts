import { BadRequestException } from '@nestjs/common';

/** The 400 for a request that no cost or key can be worked out for. */
export class BadInputException extends BadRequestException {
  constructor(message: string, cause?: unknown) {
    super(message, { cause, description: 'Bad Request' });
  }
}
