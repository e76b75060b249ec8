//! Every request that a host answers, and its replies. A peer gets them as lines of JSON.

use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::plan::{DeviceEnd, Job, SamplingInterval, Version};
use crate::probe::queues::Queues;
use crate::probe::smt::SmtReading;
use hookbench_net::pcap::OutputFrame;
use hookbench_net::program::maps::Dump;
use hookbench_net::traffic::{FlowSpec, Totals};
use hookbench_record::model::{
    Arm, Facts, Hook, HookDifference, Method, Mode, PacketFilter, PassKind, Unit,
};
use hookbench_record::packets::{Address, Addresses};
use hookbench_record::{
    CallTree, Calls, Clock, Coverage, Outcome, Profile, Round, Sampled, SmtProbing, Warning,
};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Request {
    /// Chooses the CPUs for all later requests. Replies with the [`Machine`].
    Hello {
        unit: Unit,
        /// The sender's and the receiver's, where the user chose them.
        cpus: Vec<usize>,
        device: Option<DeviceEnd>,
    },
    /// A silence of up to this long doesn't mean that the connection is gone.
    ExpectPause(Duration),
    /// Takes down any earlier set-up and builds a fresh one. Replies with its [`SetUpInfo`].
    SetUp(Box<Job>),
    /// Replaces the set-up with a fresh one like it. An existing device stays as it has been set.
    Renew,
    /// Replies with the names of this host's ends that have no carrier. Fails if one was set down.
    FindEndsWithoutCarrier,
    /// Undoes every change. Replies with the [`TearDownReport`].
    TearDown,
    /// Replies with a [`SmtReading`] from each CPU that does the work at present.
    ReadSmtProbe,
    /// Replies with a few such readings from other CPUs of the same kind.
    SurveyCpus,
    /// Saves this peak IPC for later runs, if it is the highest yet.
    RememberPeakIpc(f64),
    /// Makes the profiler. Replies with a [`Profile`] of these functions, which has no samples.
    DescribeProfile(Vec<String>),
    /// Points the profiler at the CPUs and the programs that do the work at present.
    PrepareProfiler,
    /// Runs the profiler through these intervals. Replies with the [`Sampled`], and the nodes to append
    /// to the [`CallTree`] that earlier replies have built.
    Sample(Vec<SamplingInterval>),
    /// Samples our own traffic for this long. Replies with the kernel functions that it was seen in.
    FindFunctions(Duration),
    Run(RunRequest),
    Tx(TxRequest),
}

/// The requests that a set-up for `run` answers.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum RunRequest {
    /// Pauses the flow on the private link that is in use, and turns to this one, whose flow goes on.
    /// All other requests are about the link in use.
    UseLink(LinkRole),
    /// Detaches the last pass's programs and attaches this one's. Replies with [`Attached`].
    Attach(Attachment),
    Detach,
    /// Ends any earlier flow, and starts the receiving end if this host has it. Replies with the
    /// [`FlowSpec`], its ports filled in.
    StartReceiver(FlowSpec),
    /// Starts the sending end if this host has it, and says which packets count.
    StartSender(FlowSpec, PacketFilter),
    /// Watches the flow for this long. Replies with its [`Queues`] on this host.
    FindQueues(Duration),
    /// Replies with the core-to-core latency between the sender's and the receiver's CPU, in ns.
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
    /// Sends a few frames to choose the queues of an existing device that every mode is to use. Replies
    /// with the [`Addresses`], the sender's port filled in.
    ChooseQueues(Addresses),
    /// Replies with a [`Round`] of what has arrived since the last such request.
    TakeArrivals,
    StartCapture,
    /// Replies with the first test frame since `StartCapture`, if one came.
    EndCapture,
    /// Configures the device for this arm, in place of the last one. Replies whether that may have
    /// reset the link.
    Prepare(Arm),
    /// Sends one frame. Replies with [`TxFeatures`].
    SendOne {
        mode: Mode,
        addresses: Addresses,
    },
    StartSending(Sending),
    /// Replies whether a thread is still sending. Fails if the sender has failed.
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
    SetUpInfo(SetUpInfo),
    Texts(Vec<String>),
    TearDownReport(TearDownReport),
    Queues(Queues),
    Readings(Vec<SmtReading>),
    Profile(Profile),
    Samples((Sampled, CallTree)),
    Attached(Attached),
    FlowSpec(FlowSpec),
    Window(Window),
    Audited(Audited),
    Coverage(Coverage),
    Calls(Calls),
    Dump(Dump),
    Addresses(Addresses),
    Arrivals(Round),
    Captured(Option<CapturedFrame>),
    TxFeatures(TxFeatures),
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
    /// The address of its existing device, if that has one.
    pub address: Option<IpAddr>,
}

/// Facts and warnings about a set-up that are known only at its end.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct TearDownReport {
    pub warnings: Vec<Warning>,
    /// These describe the CPUs on which an existing device's packets were handled.
    pub facts: Facts,
}

/// One host's part of a set-up.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct SetUpInfo {
    pub facts: Facts,
    pub warnings: Vec<Warning>,
    /// The address of an existing device, if it has one.
    pub address: Option<Address>,
    /// Only where this host has both ends of a cable.
    pub addresses: Option<Addresses>,
    /// Other people's programs and filters on the device.
    pub others_ahead: Vec<String>,
    /// What a reader of this driver's figures must know.
    pub caveats: Vec<String>,
    pub mtu: usize,
    pub has_knob: bool,
    /// Whether one of this host's existing devices has several queues.
    pub has_several_queues: bool,
    /// Only across veth does an skb keep its layout.
    pub is_veth: bool,
    /// Whether the traffic runs on one CPU, and there is another to move its receiver to.
    pub has_spare_cpu: bool,
    /// Whether opening and closing a window takes time from a CPU that does the work.
    pub shares_a_working_cpu: bool,
    /// Whether the SMT probe can be read. Its peak IPC is the one that earlier runs saw, or 0.
    pub smt_probe: Option<SmtProbing>,
}

/// Which of a set-up's private links.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum LinkRole {
    /// Its attachments change with each turn.
    #[default]
    Shared,
    /// It keeps its TCX links, since attaching and detaching those waits for RCU.
    Tcx,
}

/// What is to be attached during one pass of `run`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Attachment {
    pub hook: Hook,
    pub method: Option<Method>,
    pub version: Version,
    pub pass: PassKind,
}

/// The attachment as the kernel reports it, and the rewrite's remarks on the program.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Attached {
    pub as_reported: Option<String>,
    pub loader: Option<String>,
    pub differences: Vec<HookDifference>,
    pub caveats: Vec<String>,
    pub warnings: Vec<Warning>,
    /// The offloads in force on an existing receiving device.
    pub offloads: Option<String>,
    /// Whether attaching or detaching this arm resets the link.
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

/// What became of the packets between `OpenAudit` and `CloseAudit`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Audited {
    pub outcome: Outcome,
    /// Empty unless the job keeps frames.
    pub frames: Vec<OutputFrame>,
}

/// What is to be sent during one pass of `tx`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Sending {
    pub arm: Arm,
    pub addresses: Addresses,
    /// `None` sends until it is stopped.
    pub frames: Option<u64>,
    /// The sender stops after this long, even if hookbench hangs.
    pub lifetime: Duration,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CapturedFrame {
    pub bytes: Vec<u8>,
    /// Whether the skb was `CHECKSUM_PARTIAL`. The checksum has then been completed as a NIC would.
    pub had_partial_checksum: bool,
}

/// The sending device's active features.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct TxFeatures {
    pub checksums: bool,
    pub scatter_gather: bool,
}
