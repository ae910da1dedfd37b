//! The CPU and memory of the containers: the spec's, or else Howdah's choice, within the namespace's LimitRanges.

use std::collections::BTreeMap;

use howdah_contract::settings::{Resource, Settings};
use howdah_contract::tuning::Allowance;
use howdah_crds::units::Amount;
use k8s_openapi::api::core::v1::{LimitRangeItem, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use crate::model::pvc::quantity;
use crate::model::view::View;

const CPU: &str = "cpu";
const MEMORY: &str = "memory";
/// PostgreSQL's own `shared_buffers` is a quarter of it.
const DEFAULT_MEMORY_BYTES: u64 = 512 << 20;
/// In thousandths, like every amount here.
const DEFAULT_REQUESTS: [(&str, u128); 2] = [(CPU, 200), (MEMORY, DEFAULT_MEMORY_BYTES as u128 * 1000)];

/// The requests or the limits of a container.
type Side = Option<BTreeMap<String, Quantity>>;

/// What the LimitRanges say of one resource of a container.
struct Bounds {
    least: u128,
    most: u128,
    /// Of a limit to its request.
    ratio: Option<u128>,
    default_limit: Option<u128>,
    default_request: Option<u128>,
}

impl Bounds {
    fn of(view: &View, name: &str) -> Self {
        let amounts = |field: fn(&LimitRangeItem) -> &Option<BTreeMap<String, Quantity>>| {
            let items = view.snapshot.platform.limits.iter().filter(|item| item.type_ == "Container");
            items.filter_map(move |item| Some(Amount::parse(&field(item).as_ref()?.get(name)?.0)?.thousandths()))
        };
        let least = amounts(|range| &range.min).max().unwrap_or(0);
        Self {
            least,
            most: amounts(|range| &range.max).min().unwrap_or(u128::MAX),
            ratio: amounts(|range| &range.max_limit_request_ratio).min().filter(|ratio| *ratio > 0),
            default_limit: amounts(|range| &range.default).min(),
            // The API server copies the minimum there if nobody chose one.
            default_request: amounts(|range| &range.default_request).max().filter(|request| *request > least),
        }
    }

    /// The minimum for a whole pod falls to the container that does its work.
    fn of_main(view: &View, name: &str) -> Self {
        let of_pods = view.snapshot.platform.limits.iter().filter(|item| item.type_ == "Pod");
        let least = of_pods.filter_map(|item| Amount::parse(&item.min.as_ref()?.get(name)?.0)).max();
        let own = Self::of(view, name);
        Self { least: own.least.max(least.map_or(0, Amount::thousandths)), ..own }
    }

    fn limit(&self, wanted: u128) -> u128 {
        wanted.max(self.least).min(self.most)
    }

    /// `limit` is the container's own.
    fn request(&self, wanted: u128, limit: Option<u128>) -> u128 {
        let limit = limit.or(self.default_limit);
        let share = limit.zip(self.ratio).map_or(0, |(limit, ratio)| limit.saturating_mul(1000).div_ceil(ratio));
        wanted.max(self.least).max(share).min(limit.unwrap_or(self.most))
    }
}

fn text(name: &str, thousandths: u128) -> String {
    if name == CPU {
        format!("{thousandths}m")
    } else {
        quantity(thousandths.div_ceil(1000).try_into().unwrap_or(u64::MAX))
    }
}

fn resource(name: &str, thousandths: u128) -> Option<Resource> {
    let text = text(name, thousandths);
    Some(Resource { amount: Amount::parse(&text)?, text })
}

fn amount(side: &Side, name: &str) -> Option<u128> {
    Some(Amount::parse(&side.as_ref()?.get(name)?.0)?.thousandths())
}

fn set(side: &mut Side, name: &str, text: impl Into<String>) {
    side.get_or_insert_default().insert(name.to_owned(), Quantity(text.into()));
}

/// For a container whose resources Howdah chose.
pub(super) fn fit(view: &View, mut resources: ResourceRequirements, is_main: bool) -> ResourceRequirements {
    for name in [CPU, MEMORY] {
        let bounds = if is_main { Bounds::of_main(view, name) } else { Bounds::of(view, name) };
        let (request, limit) = (amount(&resources.requests, name), amount(&resources.limits, name));
        let fitted_limit = limit.map(|limit| bounds.limit(limit));
        let fitted_request = request.map(|request| bounds.request(request, fitted_limit));
        for (side, wanted, fitted) in
            [(&mut resources.requests, request, fitted_request), (&mut resources.limits, limit, fitted_limit)]
        {
            if let Some(fitted) = fitted.filter(|fitted| Some(*fitted) != wanted) {
                set(side, name, text(name, fitted));
            }
        }
    }
    resources
}

/// Kubernetes takes a limit for the request too.
fn requests(view: &View) -> BTreeMap<String, Resource> {
    let mut requests = view.settings.requests.clone();
    for (name, default) in DEFAULT_REQUESTS {
        if !requests.contains_key(name) && !view.settings.limits.contains_key(name) {
            let bounds = Bounds::of_main(view, name);
            let request = bounds.request(bounds.default_request.unwrap_or(default), None);
            requests.extend(resource(name, request).map(|request| (name.to_owned(), request)));
        }
    }
    requests
}

pub(super) fn of_postgres(view: &View) -> ResourceRequirements {
    let side = |side: &BTreeMap<String, Resource>| -> Side {
        Some(side.iter().map(|(name, resource)| (name.clone(), Quantity(resource.text.clone()))).collect())
    };
    ResourceRequirements { requests: side(&requests(view)), limits: side(&view.settings.limits), claims: None }
}

/// Halves the requests of the container `postgres`, for a pod that has two of it.
pub(super) fn halve(view: &View, resources: &mut ResourceRequirements) {
    for name in [CPU, MEMORY] {
        let limit = amount(&resources.limits, name);
        if let Some(whole) = amount(&resources.requests, name).or(limit) {
            set(&mut resources.requests, name, text(name, Bounds::of(view, name).request(whole / 2, limit)));
        }
    }
}

/// What the container `postgres` has once Kubernetes has admitted it. A LimitRange's limit of memory only caps that,
/// since it may be far more than a node has.
pub(super) fn allowance(view: &View) -> Allowance {
    let mut admitted = Settings { requests: requests(view), ..view.settings.clone() };
    let mut memory = admitted.allowance().memory_bytes;
    let is_unsaid = [&view.settings.requests, &view.settings.limits].iter().all(|side| !side.contains_key(MEMORY));
    if is_unsaid {
        memory = memory.max(Some(DEFAULT_MEMORY_BYTES));
    }
    for name in [CPU, MEMORY].into_iter().filter(|name| !view.settings.limits.contains_key(*name)) {
        let default = Bounds::of(view, name).default_limit.and_then(|limit| resource(name, limit));
        admitted.limits.extend(default.map(|limit| (name.to_owned(), limit)));
    }
    let allowance = admitted.allowance();
    let memory_bytes = memory.into_iter().chain(allowance.memory_limit_bytes).min();
    Allowance { memory_bytes, memory_is_assumed: is_unsaid && memory_bytes == memory, ..allowance }
}

/// Of a container in Howdah's image. It mirrors the shape of `spec.resources`: a pod is Guaranteed only if every
/// container is, and a quota that demands a limit demands it of all.
pub(super) fn of_helper(settings: &Settings) -> ResourceRequirements {
    let mut resources = ResourceRequirements::default();
    for (name, least, most) in [(CPU, "10m", "250m"), (MEMORY, "32Mi", "128Mi")] {
        let limit = settings.limits.get(name);
        let exact = limit.is_some_and(|limit| settings.requests.get(name).is_none_or(|request| request == limit));
        set(&mut resources.requests, name, if exact { most } else { least });
        if limit.is_some() {
            set(&mut resources.limits, name, most);
        }
    }
    resources
}

/// The limit of postgres is known to be allowed, and a drill runs postgres too.
pub(super) fn of_job(settings: &Settings) -> ResourceRequirements {
    let mut resources = ResourceRequirements::default();
    for (name, request, least_limit) in [(CPU, "100m", "100m"), (MEMORY, "128Mi", "256Mi")] {
        set(&mut resources.requests, name, request);
        if let Some(limit) = settings.limits.get(name) {
            let is_enough = Some(limit.amount) >= Amount::parse(least_limit);
            set(&mut resources.limits, name, if is_enough { &limit.text } else { least_limit });
        }
    }
    resources
}

/// PgBouncer has one thread.
pub(super) fn of_pooler(settings: &Settings) -> ResourceRequirements {
    let mut resources = ResourceRequirements::default();
    for (name, request, limit) in [(CPU, "50m", "1"), (MEMORY, "64Mi", "256Mi")] {
        set(&mut resources.requests, name, request);
        if settings.limits.contains_key(name) {
            set(&mut resources.limits, name, limit);
        }
    }
    resources
}
