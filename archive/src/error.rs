//! What can go wrong.

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The text is for users, holds no secret, and is the same each time that the same thing goes wrong.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The settings, a Secret or an argument cannot work.
    #[error("{0}")]
    Invalid(String),
    /// The store did not answer, or failed.
    #[error("{0}")]
    Unavailable(String),
    /// The store asked for fewer requests.
    #[error("{0}")]
    Throttled(String),
    /// The bucket is write-once, and still protects the object from being overwritten or deleted.
    #[error("{0}")]
    Locked(String),
    /// The store said no: the credentials, the bucket, the certificate or the like must be put right.
    #[error("{0}")]
    Refused(String),
    #[error("{object} in the repository is damaged: {why}. Put back a good copy, or take a full backup")]
    Damaged { object: String, why: String },
    #[error(
        "{object} is missing from the repository. Check that no lifecycle rule deletes objects. Put it back, or take \
         a full backup"
    )]
    Missing { object: String },
    #[error(
        "{object} is encrypted, and no key at hand opens it. Add its key to the Secret that encryptionSecret names"
    )]
    WrongKey { object: String },
    #[error("{object} has format {format}, which this version of Howdah cannot read. Upgrade Howdah")]
    NewerFormat { object: String, format: u32 },
    #[error(
        "{object} is already in the repository with other contents, and was left as it is. Check that no other \
         cluster writes to this incarnation"
    )]
    Conflict { object: String },
    /// The file is not the segment that its name says, so it was not stored. PostgreSQL may have recycled it.
    #[error("the file is not WAL segment {name}: {why}")]
    NotTheSegment { name: String, why: String },
    /// The backup's stream broke off, or what it needs went away meanwhile. Another attempt may succeed.
    #[error("the backup is not whole: {0}")]
    Incomplete(String),
    /// A local file could not be read or written.
    #[error("{0}")]
    Local(String),
    /// The repository was listed, and holds no backup of any incarnation.
    #[error("the repository holds no backup. Check its url, or wait for the first backup")]
    Empty,
    /// The goal of a restore cannot be reached.
    #[error("{0}")]
    Impossible(String),
}

impl Error {
    /// Whether trying again may succeed with nobody's help.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Unavailable(_) | Self::Throttled(_) | Self::Incomplete(_))
    }

    pub(crate) fn damaged(object: &str, why: impl Into<String>) -> Self {
        Self::Damaged { object: object.to_owned(), why: why.into() }
    }

    pub(crate) fn missing(object: &str) -> Self {
        Self::Missing { object: object.to_owned() }
    }

    pub(crate) fn local(verb: &str, path: &std::path::Path, error: &std::io::Error) -> Self {
        Self::Local(format!("cannot {verb} {}: {error}", path.display()))
    }
}
