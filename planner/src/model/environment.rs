//! The operator's own settings.

use std::collections::BTreeMap;

use howdah_crds::image::{self, MAJORS};

#[derive(Clone, Debug)]
pub struct Environment {
    pub agent_image: String,
    /// For new clusters that name neither an image nor a version.
    pub postgres_image: String,
    /// By major version, for other clusters that name no image.
    pub major_images: BTreeMap<u32, String>,
    /// For poolers that name none.
    pub pooler_image: String,
    /// The operator's own. Without it, network policies admit an operator from any.
    pub namespace: Option<String>,
    /// Such as `cluster.local`. Without it, names end in `.svc` and the pods' search path completes them.
    pub cluster_domain: Option<String>,
}

impl Environment {
    /// One that is known to be of another version is passed over, since one Kustomize `newTag` changes them all.
    pub fn image_of(&self, major: u32) -> Option<&str> {
        if self.default_major() == major {
            return Some(&self.postgres_image);
        }
        let image = self.major_images.get(&major)?;
        let fits = *image != self.postgres_image && image::major_version(image).is_none_or(|tagged| tagged == major);
        fits.then_some(image)
    }

    /// If its tag tells nothing, the default image is of the newest version that names it too, or of the newest of all.
    fn default_major(&self) -> u32 {
        let namesake = self.major_images.iter().rfind(|(_, image)| **image == self.postgres_image);
        image::major_version(&self.postgres_image).or(namesake.map(|(major, _)| *major)).unwrap_or(*MAJORS.end())
    }

    /// The longest DNS name of a Service.
    pub fn service_host(&self, service: &str, namespace: &str) -> String {
        match &self.cluster_domain {
            Some(domain) => format!("{service}.{namespace}.svc.{domain}"),
            None => format!("{service}.{namespace}.svc"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_never_gets_the_image_of_another() {
        let found = |default: &str, images: &[(u32, &str)]| {
            let environment = Environment {
                agent_image: "howdah".into(),
                postgres_image: default.into(),
                major_images: images.iter().map(|(major, image)| (*major, (*image).into())).collect(),
                pooler_image: "pgbouncer".into(),
                namespace: None,
                cluster_domain: None,
            };
            Vec::from_iter(MAJORS.map(|major| environment.image_of(major).unwrap_or("-"))).join(" ")
        };
        let images = [(15, "mirror/db:old"), (16, "postgres:18.6"), (17, "postgres:17.1"), (18, "postgres:18.6")];
        assert_eq!(found("postgres:17.10", &images), "- mirror/db:old - postgres:17.10 postgres:18.6");
        assert_eq!(found("db:new", &images[2..]), "- - - postgres:17.1 db:new");
        assert_eq!(found("db:17", &[(17, "db:17"), (18, "db:18")]), "- - - db:17 db:18");
        assert_eq!(
            found("postgres:latest", &[(17, "postgres:latest"), (18, "postgres:latest")]),
            "- - - - postgres:latest"
        );
    }
}
