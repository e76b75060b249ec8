//! Every threshold of the statistics and the analysis. A share is a fraction from 0 to 1.

use std::time::Duration;

// Confidence intervals.

/// The significance level of one interval, or of a family of simultaneous intervals.
pub const ALPHA: f64 = 0.05;
/// Two figures are equivalent if the whole interval of their difference is within this share of the base.
pub const EQUIVALENCE_MARGIN: f64 = 0.05;
/// A histogram's buckets move a figure by up to 0.4%, so no smaller change is claimed.
pub const MIN_RELATIVE_MARGIN: f64 = 0.005;
/// A tail percentile needs this many packets beyond it: a few for each batch.
pub const MIN_TAIL_PACKETS: f64 = 20.0;
pub const MIN_PACKETS_FOR_P99: f64 = 100.0 * MIN_TAIL_PACKETS;
/// Two runs or set-ups say too little about the variance between them.
pub const MIN_BATCHES: usize = 3;
/// With more, a batch is too short to outlast the autocorrelation. With fewer, Student's t is huge.
pub const MAX_BATCHES: usize = 4;
/// Quiet windows have no busy SMT sibling, which causes most of that autocorrelation.
pub const MAX_QUIET_BATCHES: usize = 8;
/// A batch needs this part of the mean weight, or its noise would be taken for that of all batches.
pub const MIN_BATCH_WEIGHT: f64 = 0.5;
/// Autocorrelation can't be estimated from fewer rounds.
pub const MIN_ROUNDS_FOR_AUTOCORRELATION: usize = 8;
/// Nearer to 1, a rough estimate would inflate the variance without bound.
pub const MAX_AUTOCORRELATION: f64 = 0.9;
/// Gives a count of zero a margin of 3, the upper end of its 95% interval (the rule of three).
pub const MIN_COUNT_VARIANCE: f64 = 2.35;

// Peak IPC and quiet windows.

/// The IPC cutoff is at least this share of peak IPC. The widest peak seen, Zen 4's, spans 11.4 to 11.8.
pub const MIN_SHARE_OF_PEAK_IPC: f64 = 0.94;
/// Other peaks are much narrower, and a sibling that stalls on memory leaves the IPC just below them.
/// So the cutoff is this many median absolute deviations below the peak's median,
pub const IPC_CUTOFF_MADS: f64 = 6.0;
/// or this share below it, if that is further.
pub const MIN_IPC_CUTOFF_GAP: f64 = 0.015;
/// An interrupt can put a reading far above the peak, but not this many at one IPC,
pub const MIN_PEAK_READINGS: u64 = 8;
/// nor this share of all readings.
pub const MIN_PEAK_SHARE: f64 = 0.002;
/// Below this share of its usual frequency, a core is throttled. It allows one turbo step, such as
/// 100 MHz in 2.4 GHz.
pub const MIN_SHARE_OF_USUAL_FREQUENCY: f64 = 0.95;
/// With less in one pass, a few windows in which a sibling came and went would decide a figure.
pub const MIN_QUIET_TIME: Duration = Duration::from_millis(20);
/// A profiled pass needs this much. With less, a line that takes a quarter of the time is 3% off by chance.
pub const MIN_QUIET_PROFILED_TIME: Duration = Duration::from_millis(200);
/// The quiet share changes from one run to the next, so the duration that is suggested has this reserve.
pub const QUIET_DURATION_RESERVE: f64 = 1.5;
/// A machine that needs longer for enough quiet time is as good as never quiet.
pub const MAX_SUGGESTED_DURATION: Duration = Duration::from_secs(300);
/// With this share of quiet windows such a sibling is rare, so that any quiet time will do.
pub const MOSTLY_QUIET_SHARE: f64 = 0.5;
/// Two shared cores whose quiet shares are further apart had different loads on their siblings.
pub const MAX_QUIET_SHARE_GAP: f64 = 0.2;

// Core-to-core latency.

/// CPUs that share a cache are several times nearer than others, and repeats differ by about a fifth.
pub const MAX_DISTANCE_STEP: f64 = 1.5;
/// Over a hundred rounds, one pair of CPUs has been seen to range from 33 to 70 ns.
pub const MAX_DISTANCE_RANGE: f64 = 2.5;

// Figures that are bimodal over the rounds.

/// Closer modes are no reason to distrust a figure.
pub const MIN_MODE_RATIO: f64 = 1.15;
/// In standard deviations within a mode. Splitting plain noise in two gives under three.
pub const MIN_MODE_SEPARATION: f64 = 5.0;
/// Fewer rounds than this are outliers and not a mode,
pub const MIN_MODE_ROUNDS: usize = 3;
/// as is a smaller share of all rounds.
pub const MIN_MODE_SHARE: f64 = 0.1;
/// Per-setup bias moves `entry` or `total` by less than this many reads of the clock.
pub const MAX_SETUP_BIAS_IN_CLOCK_READS: f64 = 2.0;
/// A shared machine moves a round's median by less than this factor.
pub const MAX_NOISE_FACTOR: f64 = 2.0;

// Shares of packets.

/// Up to this share of the packets are strays, such as ARP or those that meet a hook as it is attached.
pub const STRAY_SHARE: f64 = 0.01;
/// Above this many frames per skb, GRO merged enough that a cost per skb isn't one per packet.
pub const ANY_MERGING: f64 = 1.0 + STRAY_SHARE;
/// Frames an skb above which the arm itself gets merged skbs. Generic XDP, which bypasses GRO, still
/// meets those that GRO was holding when it was attached.
pub const STEADY_MERGING: f64 = 1.1;
/// Frames an skb from which most frames are in merged skbs, so that merging can explain their loss.
pub const MAJORITY_MERGING: f64 = 2.0;
/// Windows cut a mixed flow at random, so two shares must differ by this many margins.
pub const MIN_SHARE_GAP_IN_MARGINS: f64 = 2.0;
/// A smaller gap between two verdicts' shares is ignored, unless one of them is zero.
pub const MIN_SHARE_GAP: f64 = 0.001;
/// For shares that have no interval, such as those of copied skbs or lost events. They move by a few
/// points from run to run, and so small a part of the traffic hardly moves a figure.
pub const MIN_SHARE_GAP_WITHOUT_INTERVAL: f64 = 0.05;
/// For outcomes under a capture, where two audits meet different frames.
pub const MIN_SHARE_GAP_IN_CAPTURE: f64 = 0.1;
/// The critical value of the two-proportion z-test. It is high, as one report makes dozens of them.
pub const PROPORTION_TEST_Z: f64 = 4.0;
/// An arm lacks a verdict if it never gave it, and would have this often at the other arm's rate.
pub const MIN_EXPECTED_VERDICTS: f64 = 20.0;
/// Chance gives a verdict in so many rounds on one side and in none on the other once in 500 (sign test).
pub const MIN_ONE_SIDED_ROUNDS: usize = 10;
/// The arm without the copy may copy this share of the packets beyond a percentile. With more, the
/// percentile is partly one of copies.
pub const MAX_COPIED_SHARE_OF_TAIL: f64 = 0.2;
/// A paced sender that reaches a smaller share of its rate is falling behind.
pub const MIN_SHARE_OF_RATE: f64 = 0.9;

// Whether a setting took effect.

/// It must hold for this share of each arm's skbs. The last segment of each write is shorter, and a
/// TCP stream may have an eighth of those.
pub const MIN_SHARE_AS_ASKED: f64 = 0.75;
/// Arms whose shares of the asked length are further apart had different traffic.
pub const MAX_LENGTH_SHARE_GAP: f64 = 0.15;
/// A flow sends at most this many skbs in its turn, retransmissions included.
pub const MAX_SKBS_PER_FLOW_TURN: u64 = 8;
/// A TCP stream's writes hold several frames of up to this size, so those can be merged.
pub const MAX_MERGEABLE_FRAME: usize = 8 << 10;

// What a report mentions.

/// With a smaller share of a program's basic blocks reached, most of it is untimed. `check` wants as much to agree.
pub const MIN_COVERAGE: f64 = 0.5;
/// A primary figure's change accounts for a secondary one of the same sign and up to this multiple.
pub const MAX_SECONDARY_CHANGE_RATIO: f64 = 1.5;
/// A figure that is worse by this share is mentioned even where the change isn't significant.
pub const LARGE_CHANGE: f64 = 0.2;
/// A function with a smaller share of the whole cost is counted under `[other]`.
pub const MIN_FUNCTION_SHARE: f64 = 0.001;
/// A table of functions or lines has at most this many rows, which fit a screen.
pub const MAX_PROFILE_ROWS: usize = 15;

/// How much dearer a packet may get between two jobs of a run, if the core's other thread is busy to an
/// unknown degree in both, and if it is known to be idle in only one.
pub const DRIFT_ON_SHARED_CORE: f64 = 0.3;
pub const DRIFT_BETWEEN_CORE_STATES: f64 = 0.7;
