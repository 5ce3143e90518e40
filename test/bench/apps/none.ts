import { UseGuards } from '@nestjs/common';
import { authGuard, type Guarding, type Serving } from './app.js';

export const guarding = ({ scenario }: Serving): Guarding => ({
  decorators: scenario === 'late-limit' ? [UseGuards(authGuard)] : [],
});
