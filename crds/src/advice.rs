//! Limits and remedies that the CRDs' rules and the operator's own checks share. Each remedy follows a field's name.

pub const MIN_VOLUME_BYTES: u64 = 256 << 20;
pub const MAX_VOLUME_BYTES: u64 = 256 << 40;
pub const SIZE_ADVICE: &str = "must be a size from 256Mi to 256Ti, such as 10Gi or 10G: \
    the units are Mi, Gi, Ti, M, G and T, with no B and no space";
pub const AFTER_ADVICE: &str = "must be a duration from 1s to 1h, with its unit, such as 3s, 1500ms or 1m30s";
pub const REPLACE_ADVICE: &str =
    "must be never, or a duration from 1s to 720h, such as 15m or 1h30m: the units are s, m and h";
pub const MAX_LAG_BYTES: u64 = 1 << 40;
pub const LAG_ADVICE: &str = "must be a size from 0 to 1Ti, such as 16Mi: the units are Ki, Mi, Gi and Ti, with no B";
pub const STRICT_ADVICE: &str =
    "cannot be Strict with one instance, since no commit could finish: raise spec.instances, or use Available";
pub const VERSION_ADVICE: &str =
    "must be a major version from 14 to 18, such as 18: name a minor release in spec.image";
pub const SOURCE_ADVICE: &str = "must have connectionSecret, repository or both, unless promote is true";

pub const LOCATION_ADVICE: &str = "must have either url or volumeClaim";
pub const URL_ADVICE: &str =
    "must be s3://, gs:// or az://, then a bucket and perhaps a prefix, such as s3://backups/shop";
pub const ENDPOINT_ADVICE: &str =
    "must be an address such as https://s3.example.com, with its scheme and with no password or query";
pub const RETENTION_ADVICE: &str = "must be a period from 1s to 3650d, as a whole number with its unit, such as 36h, \
    30d, 4w or 6 months (a bare m could mean minutes or months)";
pub const SCHEDULE_NAME_ADVICE: &str = "must be at most 40 lower-case letters, digits and hyphens";
pub const BOOTSTRAP_ADVICE: &str = "must have at most one of initdb, restore, clone and import";
pub const CLUSTER_NAME_ADVICE: &str =
    "must be a cluster's name: at most 40 lower-case letters, digits and hyphens, starting with a letter";

pub const DESTINATION_ADVICE: &str = "must have either into, which names a new cluster, or inPlace";
pub const OVERRIDES_ADVICE: &str = "applies only with into: remove it";
pub const SAME_NAME_ADVICE: &str = "must name a new cluster: to restore over this one, use inPlace";
pub const NO_TARGET_ADVICE: &str =
    "names nothing: give it a time, lsn, xid, restorePoint or backup, or leave it out for the latest commit";
pub const ONE_TARGET_ADVICE: &str = "must have at most one of time, lsn, xid, restorePoint and backup";
pub const LSN_ADVICE: &str = "must be an LSN as PostgreSQL writes it, such as 0/3000060";
