"""OpenTelemetry traces. The gateway makes every span, so that none is lost with the actor that it is about."""
