-- An invented bike-share scheme. The rows come from arithmetic on their number, so every build is the same.
CREATE TABLE stations (
    station_id INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    district TEXT NOT NULL,
    docks INTEGER NOT NULL,
    elev_m INTEGER NOT NULL
);
CREATE TABLE bikes (
    bike_id INTEGER PRIMARY KEY,
    kind TEXT NOT NULL,
    home_station INTEGER NOT NULL REFERENCES stations,
    bought_on TEXT NOT NULL,
    odo_km INTEGER NOT NULL,
    batt_pct INTEGER,
    status TEXT NOT NULL
);
CREATE TABLE riders (
    rider_id INTEGER PRIMARY KEY,
    tier TEXT NOT NULL,
    joined_on TEXT NOT NULL,
    credit_cents INTEGER NOT NULL
);
CREATE TABLE trips (
    trip_id INTEGER PRIMARY KEY,
    rider_id INTEGER NOT NULL REFERENCES riders,
    bike_id INTEGER NOT NULL REFERENCES bikes,
    from_station INTEGER NOT NULL REFERENCES stations,
    to_station INTEGER NOT NULL REFERENCES stations,
    started_at TEXT NOT NULL,
    secs INTEGER NOT NULL,
    dist_m INTEGER NOT NULL,
    fare_cents INTEGER NOT NULL
);
CREATE TABLE repairs (
    repair_id INTEGER PRIMARY KEY,
    bike_id INTEGER NOT NULL REFERENCES bikes,
    part TEXT NOT NULL,
    opened_on TEXT NOT NULL,
    closed_on TEXT,
    cost_cents INTEGER NOT NULL
);

INSERT INTO stations VALUES
    (1, 'Ferry Steps', 'Harbour', 24, 3), (2, 'Fish Market', 'Harbour', 12, 5), (3, 'Dry Dock', 'Harbour', 10, 8),
    (4, 'Clock Square', 'Old Town', 30, 22), (5, 'Tanners Row', 'Old Town', 8, 31), (6, 'North Gate', 'Old Town', 14, 47),
    (7, 'Library', 'Campus', 20, 58), (8, 'Playing Fields', 'Campus', 16, 64), (9, 'Observatory', 'Heights', 6, 141),
    (10, 'Water Tower', 'Heights', 9, 112);

-- Each number comes with four scrambled ones.
CREATE TEMP TABLE numbers AS
WITH RECURSIVE counted (n, a) AS (SELECT 1, 20240301 UNION ALL SELECT n + 1, a * 48271 % 2147483647 FROM counted WHERE n < 600)
SELECT n, a, a * 16807 % 2147483647 AS b, a * 69621 % 2147483647 AS c, a * 39373 % 2147483647 AS d FROM counted;

INSERT INTO bikes
SELECT n, CASE WHEN n % 3 = 0 THEN 'E' WHEN n % 10 = 1 THEN 'C' ELSE 'S' END, 1 + a % 10,
       date('2021-01-01', '+' || (b % 1000) || ' days'), 300 + c % 7000, CASE WHEN n % 3 = 0 THEN 5 + d % 70 END,
       CASE WHEN n % 13 = 0 THEN 'retired' WHEN n % 7 = 0 THEN 'workshop' ELSE 'active' END
FROM numbers WHERE n <= 45;

INSERT INTO riders
SELECT n, CASE c % 4 WHEN 0 THEN 'Y' WHEN 1 THEN 'M' ELSE 'P' END, date('2022-06-01', '+' || (a % 570) || ' days'), d % 9 * 100
FROM numbers WHERE n <= 60;

INSERT INTO trips
SELECT n, 1 + min(a % 60, b % 60), 1 + c % 45, from_station,
       CASE WHEN n % 23 = 0 THEN from_station ELSE 1 + b / 7 % 10 END,
       datetime('2024-01-01 06:00:00', '+' || (c / 11 % 182) || ' days', '+' || (d / 13 % 960) || ' minutes'),
       secs, secs * (20 + a / 17 % 40) / 10, 100 + secs / 60 * 12
FROM (
    SELECT *, 1 + min(d % 10, a / 3 % 12) AS from_station, CASE WHEN n % 23 = 0 THEN 20 + b % 200 ELSE 180 + b / 5 % 3000 END AS secs
    FROM numbers
);

INSERT INTO repairs
SELECT n, 1 + d % 45, CASE a % 5 WHEN 0 THEN 'brakes' WHEN 1 THEN 'tyre' WHEN 2 THEN 'chain' WHEN 3 THEN 'lights' ELSE 'saddle' END,
       date('2024-01-01', '+' || (b % 170) || ' days'),
       CASE WHEN n % 6 <> 0 THEN date('2024-01-01', '+' || (b % 170 + 1 + c % 12) || ' days') END, 500 + c / 3 % 9000
FROM numbers WHERE n <= 80;

DROP TABLE numbers;
