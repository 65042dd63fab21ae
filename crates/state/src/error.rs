//! The errors that clients see. Their codes and texts are part of the protocol: clients match them literally.

use quorate_log::Unavailable;
use quorate_log::memory::admission::NoMemory;
use quorate_log::proto::peer::ChangeRefusal;
use quorate_log::storage::damage::Damage;

/// An error that a client receives, with etcd's text where etcd has one.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ApiError {
    #[error("etcdserver: key is not provided")]
    EmptyKey,
    #[error("etcdserver: key not found")]
    KeyNotFound,
    #[error("etcdserver: value is provided")]
    ValueProvided,
    #[error("etcdserver: lease is provided")]
    LeaseProvided,
    #[error("etcdserver: too many operations in txn request")]
    TooManyOps,
    #[error("etcdserver: duplicate key given in txn request")]
    DuplicateKey,
    #[error("etcdserver: invalid sort option")]
    InvalidSortOption,
    #[error("etcdserver: request is too large")]
    RequestTooLarge,
    #[error("etcdserver: mvcc: required revision has been compacted")]
    Compacted,
    #[error("etcdserver: mvcc: required revision is a future revision")]
    FutureRevision,
    #[error("etcdserver: mvcc: database space exceeded")]
    NoSpace,
    #[error("etcdserver: requested lease not found")]
    LeaseNotFound,
    #[error("etcdserver: lease already exists")]
    LeaseExists,
    #[error("etcdserver: too large lease TTL")]
    LeaseTtlTooLarge,
    #[error("etcdserver: too many requests")]
    TooManyRequests,
    #[error("etcdserver: no leader")]
    NoLeader,
    /// The request timed out. A write that ends this way may or may not have taken effect.
    #[error("etcdserver: request timed out")]
    Timeout,
    /// The member has stopped. A write that was under way may or may not have taken effect.
    #[error("etcdserver: server stopped")]
    Stopped,
    #[error("etcdserver: corrupt cluster")]
    Corrupt,
    #[error("etcdserver: member not found")]
    MemberNotFound,
    #[error("etcdserver: Peer URLs already exists")]
    PeerUrlExists,
    #[error("etcdserver: given member URLs are invalid")]
    BadMemberUrls,
    #[error("etcdserver: can only promote a learner member")]
    NotLearner,
    #[error("etcdserver: can only promote a learner member which is in sync with leader")]
    LearnerBehind,
    #[error("etcdserver: too many learner members in cluster")]
    TooManyLearners,
    #[error("etcdserver: re-configuration failed due to not enough started members")]
    NotEnoughMembers,
    #[error("etcdserver: unhealthy cluster")]
    Unhealthy,
    #[error("etcdserver: rpc not supported for learner")]
    NotForLearner,
    #[error("etcdserver: not leader")]
    NotLeader,
    #[error("etcdserver: bad leader transferee")]
    BadTransferee,
    #[error("etcdserver: user name is empty")]
    UserEmpty,
    #[error("etcdserver: user name already exists")]
    UserExists,
    #[error("etcdserver: user name not found")]
    UserNotFound,
    #[error("etcdserver: role name is empty")]
    RoleEmpty,
    #[error("etcdserver: role name already exists")]
    RoleExists,
    #[error("etcdserver: role name not found")]
    RoleNotFound,
    #[error("etcdserver: role is not granted to the user")]
    RoleNotGranted,
    #[error("etcdserver: permission not given")]
    PermissionNotGiven,
    #[error("etcdserver: permission is not granted to the role")]
    PermissionNotGranted,
    #[error("etcdserver: permission denied")]
    PermissionDenied,
    #[error("etcdserver: root user does not exist")]
    NoRootUser,
    #[error("etcdserver: root user does not have root role")]
    NoRootRole,
    #[error("etcdserver: invalid auth management")]
    InvalidAuthChange,
    #[error("etcdserver: authentication is not enabled")]
    AuthNotEnabled,
    #[error("etcdserver: authentication failed, invalid user ID or password")]
    AuthFailed,
    #[error("etcdserver: invalid auth token")]
    InvalidToken,
    #[error("auth: authentication failed, password was given for no password user")]
    NoPasswordUser,
    #[error("bcrypt: password length exceeds 72 bytes")]
    PasswordTooLong,
    #[error("quorate: users and roles take up all the 16 MiB allowed; delete some")]
    AuthFull,
    #[error("mutex: session is expired")]
    SessionExpired,
    #[error("election: no leader")]
    NobodyElected,
    #[error("election: not leader")]
    NotElected,
    #[error("\"leader\" field must be provided")]
    LeaderKeyMissing,
    #[error("quorate: {0}")]
    Unsupported(&'static str),
    #[error("quorate: the reads of this transaction return too much; make them separately")]
    ResponseTooLarge,
    #[error("quorate: this transaction compares too many keys or values; give it narrower ranges")]
    ComparesTooMuch,
    /// The transaction has taken effect, on every member alike, but its reads return too much to be sent.
    #[error("quorate: the transaction took effect, but its reads return too much to be sent")]
    ResponseLost,
    #[error("quorate: the range is too large for one response; give it a limit, or use RangeStream")]
    RangeTooLarge,
    /// The request has taken effect, but its response is too large for this member to hold.
    #[error("quorate: the request took effect, but this member has no room for so large a response")]
    ResponseDropped,
    #[error("quorate: this needs cluster version {0}; upgrade every member, and see that each has started since")]
    NeedsClusterVersion(u32),
    #[error("quorate: {0}")]
    Invalid(&'static str),
    #[error("quorate: {0}")]
    Unavailable(&'static str),
    #[error("quorate: {1}")]
    Explained(Code, Box<str>),
}

/// The gRPC status codes in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    Unknown = 2,
    InvalidArgument = 3,
    NotFound = 5,
    PermissionDenied = 7,
    ResourceExhausted = 8,
    FailedPrecondition = 9,
    OutOfRange = 11,
    Unimplemented = 12,
    Unavailable = 14,
    DataLoss = 15,
    Unauthenticated = 16,
}

impl ApiError {
    pub fn explained(code: Code, text: impl ToString) -> Self {
        Self::Explained(code, text.to_string().into())
    }

    pub fn code(&self) -> Code {
        use ApiError::*;
        match self {
            EmptyKey | KeyNotFound | ValueProvided | LeaseProvided | TooManyOps | DuplicateKey | InvalidSortOption
            | RequestTooLarge | BadMemberUrls | Invalid(_) => Code::InvalidArgument,
            Compacted | FutureRevision | LeaseTtlTooLarge => Code::OutOfRange,
            ResponseLost | ResponseDropped => Code::Unknown,
            NoSpace | TooManyRequests | ResponseTooLarge | ComparesTooMuch | RangeTooLarge => Code::ResourceExhausted,
            LeaseNotFound | MemberNotFound => Code::NotFound,
            LeaseExists
            | PeerUrlExists
            | NotLearner
            | LearnerBehind
            | TooManyLearners
            | NotEnoughMembers
            | NotLeader
            | BadTransferee
            | NeedsClusterVersion(_) => Code::FailedPrecondition,
            Explained(code, _) => *code,
            Unsupported(_) => Code::Unimplemented,
            NoLeader | Timeout | Stopped | Unhealthy | NotForLearner | Unavailable(_) => Code::Unavailable,
            Corrupt => Code::DataLoss,
            UserEmpty | RoleEmpty | PermissionNotGiven | InvalidAuthChange | AuthFailed => Code::InvalidArgument,
            UserExists | UserNotFound | RoleExists | RoleNotFound | RoleNotGranted | PermissionNotGranted
            | NoRootUser | NoRootRole | AuthNotEnabled => Code::FailedPrecondition,
            PermissionDenied => Code::PermissionDenied,
            InvalidToken => Code::Unauthenticated,
            AuthFull => Code::ResourceExhausted,
            NoPasswordUser | PasswordTooLong | SessionExpired | NobodyElected | NotElected | LeaderKeyMissing => {
                Code::Unknown
            }
        }
    }
}

impl From<Unavailable> for ApiError {
    fn from(unavailable: Unavailable) -> Self {
        match unavailable {
            Unavailable::Overloaded => ApiError::TooManyRequests,
            Unavailable::Timeout => ApiError::Timeout,
            Unavailable::Stopped => ApiError::Stopped,
        }
    }
}

impl From<ChangeRefusal> for ApiError {
    fn from(refusal: ChangeRefusal) -> Self {
        match refusal {
            ChangeRefusal::Busy => Self::Timeout,
            ChangeRefusal::NoSuchMember => Self::MemberNotFound,
            ChangeRefusal::UrlTaken => Self::PeerUrlExists,
            ChangeRefusal::TooManyLearners => Self::TooManyLearners,
            ChangeRefusal::TooManyMembers => Self::Invalid("the cluster has as many members as it can have"),
            ChangeRefusal::NotALearner => Self::NotLearner,
            ChangeRefusal::LearnerBehind => Self::LearnerBehind,
            ChangeRefusal::LastVoter => Self::NotEnoughMembers,
            ChangeRefusal::NoQuorumLeft => Self::Unhealthy,
        }
    }
}

impl From<NoMemory> for ApiError {
    fn from(NoMemory: NoMemory) -> Self {
        Self::TooManyRequests
    }
}

/// Why a call to the store failed. A refusal is the same on every member, while damage is local to one.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    #[error(transparent)]
    Refused(#[from] ApiError),
    #[error(transparent)]
    Damaged(#[from] Damage),
}
