-- A job may run again, so each statement must be safe to repeat.
CREATE TABLE IF NOT EXISTS readings (
    sensor text NOT NULL,
    taken_at timestamptz NOT NULL DEFAULT now(),
    value double precision NOT NULL
);
CREATE INDEX IF NOT EXISTS readings_by_sensor ON readings (sensor, taken_at);
