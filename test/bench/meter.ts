/** An OpenTelemetry meter that aggregates. Without a reader the SDK would drop what it is given. */
export async function realMeter() {
  const { MeterProvider, MetricReader } = await import('@opentelemetry/sdk-metrics');
  class IdleReader extends MetricReader {
    protected async onForceFlush() {}
    protected async onShutdown() {}
  }
  return new MeterProvider({ readers: [new IdleReader()] }).getMeter('bench');
}
