//! Every request that a host answers, and its replies. A peer gets them as lines of JSON.

use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::plan::{DeviceEnd, Job, Stretch, Version};
use crate::probe::gauge::Reading;
use crate::probe::queues::Queues;
use hookbench_net::pcap::LeftFrame;
use hookbench_net::program::maps::Dump;
use hookbench_net::traffic::{Spec, Totals};
use hookbench_record::model::{
    Arm, Facts, Hook, HookDifference, Method, Mode, PacketFilter, PassKind, Unit,
};
use hookbench_record::packets::{Address, Addresses};
use hookbench_record::{
    CallTree, Calls, Clock, Coverage, Outcome, Profile, Round, Sampled, SmtProbing, Warning,
};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Request {
    /// Chooses the CPUs for all that follows, and replies with the [`Machine`].
    Hello {
        unit: Unit,
        /// The sender's and the receiver's, where the user chose them.
        cpus: Vec<usize>,
        device: Option<DeviceEnd>,
    },
    /// A silence of up to this long doesn't mean that the connection is gone.
    ExpectPause(Duration),
    /// Takes down any earlier set-up and builds a fresh one. Replies with its [`Description`].
    SetUp(Box<Job>),
    /// Replaces the set-up with a fresh one like it. An existing device stays as it has been set.
    Renew,
    /// Replies with the names of this host's ends that have no carrier. Fails if one was set down.
    FindEndsWithoutCarrier,
    /// Puts everything back. Replies with the [`Review`].
    TearDown,
    /// Replies with a [`Reading`] from each CPU that does the work at present.
    ReadGauge,
    /// Replies with a few from other CPUs of the same kind.
    SurveyCpus,
    /// Keeps this width for later runs, if it is the highest yet.
    RememberPlateau(f64),
    /// Makes the profiler. Replies with a [`Profile`] of these functions, which has no samples.
    DescribeProfile(Vec<String>),
    /// Points the profiler at the CPUs and the programs that do the work at present.
    AimProfiler,
    /// Replies with the [`Samples`], once they have all passed.
    Sample(Vec<Stretch>),
    /// Samples our own traffic for this long. Replies with the kernel functions that it was seen in.
    FindFunctions(Duration),
    Run(RunRequest),
    Tx(TxRequest),
}

/// The requests that a set-up for `run` answers.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum RunRequest {
    /// Takes off the last pass's programs and puts on this one's. Replies with [`Attached`].
    Attach(Attachment),
    Detach,
    /// Ends any earlier flow, and starts the receiving end if this host has it. Replies with the
    /// [`Spec`], its ports filled in.
    Serve(Spec),
    /// Starts the sending end if this host has it, and says which packets count.
    Drive(Spec, PacketFilter),
    /// Watches the flow for this long. Replies with its [`Queues`] on this host.
    FindQueues(Duration),
    /// Replies with the distance between the sender's and the receiver's CPU, in ns.
    MeasureDistance,
    OpenWindow,
    /// Replies with the [`Window`].
    CloseWindow,
    OpenAudit,
    /// Replies with what was [`Audited`].
    CloseAudit,
    /// Replies with the [`Coverage`] since the attachment.
    ReadCoverage,
    ClearCalls,
    /// Replies with the [`Calls`] since they were cleared.
    ReadCalls,
    /// Replies with a [`Dump`] of the attached program's maps.
    DumpMaps,
}

/// The requests that a set-up for `tx` answers.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum TxRequest {
    /// Starts counting. Replies with the [`Addresses`], the receiver's port filled in. With a
    /// lifetime, an application receives the frames and times them.
    Listen {
        addresses: Addresses,
        application: Option<Duration>,
    },
    /// Settles on the queues of an existing device that every mode is to use, with a few frames.
    /// Replies with the [`Addresses`], the sender's port filled in.
    ChooseQueues(Addresses),
    /// Replies with a [`Round`] of what has arrived since the last such request.
    TakeArrivals,
    StartCapture,
    /// Replies with the first test frame since `StartCapture`, if one came.
    EndCapture,
    /// Gives the device what this arm needs, and takes away the last one's. Replies whether that
    /// may have reset the link.
    Prepare(Arm),
    /// Sends one frame. Replies with [`SenderOffers`].
    SendOne {
        mode: Mode,
        addresses: Addresses,
    },
    StartSending(Sending),
    /// Replies whether a thread is still at it. Fails if the sender has.
    IsSending,
    /// Replies with the [`Totals`].
    StopSending,
}

impl From<RunRequest> for Request {
    fn from(request: RunRequest) -> Self {
        Self::Run(request)
    }
}

impl From<TxRequest> for Request {
    fn from(request: TxRequest) -> Self {
        Self::Tx(request)
    }
}

/// Declares [`Reply`], with a conversion to and from what each variant holds.
macro_rules! replies {
    ($($variant:ident($content:ty)),* $(,)?) => {
        #[derive(Debug, Serialize, Deserialize)]
        pub enum Reply { $($variant(Box<$content>)),* }

        $(
            impl From<$content> for Reply {
                fn from(content: $content) -> Self {
                    Self::$variant(Box::new(content))
                }
            }

            impl TryFrom<Reply> for $content {
                type Error = Reply;

                fn try_from(reply: Reply) -> Result<Self, Reply> {
                    match reply {
                        Reply::$variant(content) => Ok(*content),
                        other => Err(other),
                    }
                }
            }
        )*
    };
}

replies! {
    Done(()),
    Answer(bool),
    Number(f64),
    Machine(Machine),
    Description(Description),
    Texts(Vec<String>),
    Review(Review),
    Queues(Queues),
    Readings(Vec<Reading>),
    Profile(Profile),
    Samples(Samples),
    Attached(Attached),
    Spec(Spec),
    Window(Window),
    Audited(Audited),
    Coverage(Coverage),
    Calls(Calls),
    Dump(Dump),
    Addresses(Addresses),
    Arrivals(Round),
    Captured(Option<CapturedFrame>),
    SenderOffers(SenderOffers),
    Totals(Totals),
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Machine {
    pub facts: Facts,
    pub clock: Clock,
    pub warnings: Vec<Warning>,
    pub has_netperf: bool,
    /// The address at which ssh reached this host, if it did.
    pub ssh_server: Option<IpAddr>,
    /// Its existing device's, if that has one.
    pub address: Option<IpAddr>,
}

/// What can be told of a set-up only at its end.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Review {
    pub warnings: Vec<Warning>,
    /// Of the CPUs on which an existing device's packets were handled.
    pub facts: Facts,
}

/// One host's part of a set-up.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Description {
    pub facts: Facts,
    pub warnings: Vec<Warning>,
    /// An existing device's, if it has one.
    pub address: Option<Address>,
    /// Only where this host has both ends of a cable.
    pub addresses: Option<Addresses>,
    /// Other people's programs and filters on the device.
    pub others_ahead: Vec<String>,
    /// What a reader of this driver's figures must know.
    pub caveats: Vec<String>,
    pub mtu: usize,
    pub has_knob: bool,
    /// Whether an existing device that this host has has several queues.
    pub has_several_queues: bool,
    /// Only across veth does an skb keep its shape.
    pub is_veth: bool,
    /// Whether the traffic runs on one CPU, and there is another to move its receiver to.
    pub has_spare_cpu: bool,
    /// Whether opening and closing a window takes time from a CPU that does the work.
    pub shares_a_working_cpu: bool,
    /// Whether the gauge can be read. Its plateau is the one that earlier runs saw, or 0.
    pub gauge: Option<SmtProbing>,
}

/// What is to be attached during one pass of `run`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Attachment {
    pub hook: Hook,
    pub method: Option<Method>,
    pub version: Version,
    pub pass: PassKind,
}

/// What the kernel confirmed, and what the rewrite has to say.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Attached {
    pub as_reported: Option<String>,
    pub loader: Option<String>,
    pub differences: Vec<HookDifference>,
    pub caveats: Vec<String>,
    pub warnings: Vec<Warning>,
    /// Those in force on an existing device that receives.
    pub offloads: Option<String>,
    /// Whether putting this arm on or taking it off resets the link.
    pub resets_link: bool,
    /// Whether the link may be down now, from this arm or the one before it.
    pub has_disturbed_link: bool,
    /// Whether its maps have seen no packet yet.
    pub is_fresh: bool,
}

/// What one host saw between `OpenWindow` and `CloseWindow`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Window {
    pub round: Round,
    /// Whether replies reached the sender's stack, where this host has the sender.
    pub replies_arrived: Option<bool>,
    pub has_lost_carrier: bool,
}

/// What the profiler saw during one window.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Samples {
    pub sampled: Sampled,
    /// To append to the tree that earlier replies have built.
    pub new_calls: CallTree,
}

/// What became of the packets between `OpenAudit` and `CloseAudit`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Audited {
    pub outcome: Outcome,
    /// Empty unless the job keeps frames.
    pub frames: Vec<LeftFrame>,
}

/// What is to be sent during one pass of `tx`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Sending {
    pub arm: Arm,
    pub addresses: Addresses,
    /// `None` sends until it is stopped.
    pub frames: Option<u64>,
    /// It stops by itself after this long, whatever becomes of us.
    pub lifetime: Duration,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CapturedFrame {
    pub bytes: Vec<u8>,
    /// Whether its checksum was still to be computed, which has then been done as a NIC would.
    pub checksum_was_open: bool,
}

/// What the sending device says that it can do.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct SenderOffers {
    pub checksums: bool,
    pub scatter_gather: bool,
}
