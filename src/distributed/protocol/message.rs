//! One type for the messages of all streams, so that one piece of code keeps every link.

use super::*;

/// One stream each way between two processes, as one of them numbers it.
pub type LinkId = u64;

/// The call that a link is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    PushPull,
    Control,
    Follow,
    Discover,
}

/// A link's events come in order, and end with one `Closed` or one `Denied`.
#[derive(Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "nearly every event is a message")]
pub enum LinkEvent {
    /// A link that this process dialled.
    Opened(LinkId),
    Accepted(LinkId, Service),
    Message(LinkId, Message),
    /// A piece of a long message came, so the peer is alive.
    Heard(LinkId),
    /// Also a failed dial.
    Closed(LinkId, String),
    /// The two sides' secrets, TLS settings or services do not fit, so calling again will not help.
    Denied(LinkId, String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    Link(LinkMessage),
    End(JobEnd),
    ClusterState(ClusterState),
    Directory(Directory),

    Request(Request),
    Reply(Reply),

    Command(Command),
    ShardStatus(ShardStatus),
    ShardSaved(ShardSaved),
    TransferFailed(TransferFailed),
    FetchPart(FetchPart),
    PartFetched(PartFetched),
    StorePart(StorePart),
    PartStored(String),

    JobAssignment(JobAssignment),
    WorkAssignment(WorkAssignment),
    Segment(Segment),
    Report(Report),
    AuxResult(AuxResult),
    WorkerError(WorkerError),
    Leave(Empty),
}

/// The message type of one direction of one service.
pub trait Envelope: prost::Message + Default + 'static {
    /// `None` if this stream carries no such message.
    fn wrap(message: Message) -> Option<Self>;
    fn open(self) -> Option<Message>;
}

macro_rules! envelopes {
    ($($envelope:ident, $module:ident: $($kind:ident)*;)*) => {$(
        impl Envelope for $envelope {
            fn wrap(message: Message) -> Option<Self> {
                let kind = match message {
                    $(Message::$kind(inner) => $module::Kind::$kind(inner),)*
                    _ => return None,
                };
                Some(Self { kind: Some(kind) })
            }

            fn open(self) -> Option<Message> {
                Some(match self.kind? {
                    $($module::Kind::$kind(inner) => Message::$kind(inner),)*
                })
            }
        }
    )*};
}

envelopes! {
    WorkerToShard, worker_to_shard: Link Request;
    ShardToWorker, shard_to_worker: Link Reply ClusterState End;
    LeaderToShard, leader_to_shard: Link Command PartFetched PartStored End;
    ShardToLeader, shard_to_leader:
        Link ClusterState ShardStatus ShardSaved TransferFailed FetchPart StorePart End;
    WorkerToLeader, worker_to_leader: Link Report AuxResult WorkerError Leave;
    LeaderToWorker, leader_to_worker: Link JobAssignment WorkAssignment Segment End;
    DiscoverRequest, discover_request: Link;
    DiscoverReply, discover_reply: Link Directory;
}

impl From<LinkKind> for Message {
    fn from(kind: LinkKind) -> Self {
        Self::Link(LinkMessage { kind: Some(kind) })
    }
}

impl Message {
    /// In the order of the fields.
    pub fn blobs(&mut self) -> Vec<&mut Blob> {
        let mut blobs = Vec::new();
        match self {
            Self::Request(Request { push, pull, .. }) => {
                if let Some(Push { gradient, .. }) = push {
                    let Gradient {
                        dense,
                        ids,
                        rows,
                        counts,
                        ..
                    } = gradient;
                    blobs.extend([dense, &mut ids.ids, rows, counts]);
                }
                let lanes = pull.iter_mut().flat_map(|pull| &mut pull.ids);
                blobs.extend(lanes.map(|lane| &mut lane.ids));
            }
            Self::Reply(Reply {
                answer: Some(Answer::Done(weights)),
                ..
            }) => {
                blobs.push(&mut weights.dense);
                blobs.extend(&mut weights.rows);
                blobs.push(&mut weights.frozen);
            }
            Self::Command(Command {
                kind: Some(CommandKind::Load(Load { layout: blob, .. })),
                ..
            })
            | Self::PartFetched(PartFetched { contents: blob, .. })
            | Self::StorePart(StorePart { contents: blob, .. })
            | Self::Segment(Segment { survey: blob, .. })
            | Self::AuxResult(AuxResult { result: blob, .. }) => blobs.push(blob),
            Self::JobAssignment(assigned) => {
                blobs.extend([&mut assigned.job, &mut assigned.survey, &mut assigned.model]);
            }
            _ => {}
        }
        blobs
    }
}
