//! What a dump has from the service or the operator that it was taken under.

use howdah_contract::provision::{CLOUDS_DATABASES, OWN_PREFIX, TEMPLATES};

const ROLES: &[&str] = &[
    "azure_pg_admin",
    "azure_superuser",
    "azuresu",
    "cloud_admin",
    "heroku_admin",
    "neon_superuser",
    "rds_ad",
    "rds_extension",
    "rds_iam",
    "rds_password",
    "rds_replication",
    "rds_reserved",
    "rds_superuser",
    "rdsadmin",
    "rdsproxyadmin",
    "rdsrepladmin",
    "rdstopmgr",
];
const ROLE_PREFIXES: &[&str] = &["alloydb", "cloudsql", OWN_PREFIX];

/// They are left out unless the image has them. PostgreSQL 17 dropped the first.
pub const EXTENSIONS: &[&str] = &[
    "adminpack",
    "aws_commons",
    "aws_lambda",
    "aws_ml",
    "aws_s3",
    "azure",
    "google_columnar_engine",
    "google_db_advisor",
    "google_ml_integration",
    "google_vacuum_mgmt",
    "neon",
    "neon_utils",
    "pgaadauth",
    "rds_activity_stream",
    "rds_tools",
];

pub const SCHEMAS: &[&str] = &["_heroku", "aws_commons", "aws_lambda", "aws_s3", "google_vacuum_mgmt", "rds_tools"];

/// In the database `postgres`, for the pooler.
pub const OWN_SCHEMA: &str = "howdah";

/// The superuser, and the roles that a service runs itself with.
pub fn is_administrator(role: &str) -> bool {
    role == "postgres" || ROLES.contains(&role) || ROLE_PREFIXES.iter().any(|prefix| role.starts_with(prefix))
}

pub fn is_no_users_database(name: &str) -> bool {
    CLOUDS_DATABASES.contains(&name) || TEMPLATES.contains(&name)
}
