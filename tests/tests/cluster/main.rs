//! Scenarios on Kubernetes, with real Pods. One binary, so one node: `make test-cluster`.

mod chart;
mod definitions;
mod node;
