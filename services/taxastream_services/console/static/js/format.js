// Formats values for display. A null or undefined value gives MISSING_VALUE.

export const MISSING_VALUE = "–";

const SECONDS_PER_DAY = 86400;
const DURATION_UNITS = [
  { name: "years", seconds: 365.25 * SECONDS_PER_DAY },
  { name: "days", seconds: SECONDS_PER_DAY },
  { name: "h", seconds: 3600 },
  { name: "min", seconds: 60 },
];

export function formatInteger(value) {
  return value == null ? MISSING_VALUE : Math.round(value).toLocaleString("en");
}

/** Three significant digits, or all integer digits from 100 up. */
export function formatNumber(value) {
  if (value == null || Math.abs(value) >= 100) return formatInteger(value);
  return value.toLocaleString("en", { maximumSignificantDigits: 3 });
}

export function formatPercent(fraction, decimalCount = 0) {
  return fraction == null ? MISSING_VALUE : `${(100 * fraction).toFixed(decimalCount)}%`;
}

/** Return, for example, "1 image" or "1,200 images". */
export function formatCount(count, singularNoun) {
  return `${formatInteger(count)} ${singularNoun}${count === 1 ? "" : "s"}`;
}

export function formatTimestamp(timestamp) {
  if (!timestamp) return MISSING_VALUE;
  return `${new Date(timestamp).toISOString().slice(0, 16).replace("T", " ")} UTC`;
}

/** Use the largest unit that gives a number of at least 2. */
export function formatDuration(seconds) {
  if (seconds == null) return MISSING_VALUE;
  const unit = DURATION_UNITS.find((candidate) => Math.abs(seconds) >= 2 * candidate.seconds);
  return unit ? `${Math.round(seconds / unit.seconds)} ${unit.name}` : `${Math.round(seconds)} s`;
}
