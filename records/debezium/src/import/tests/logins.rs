//! Logins to the Kafka of a cloud.

use super::*;

const BROKERS: &str = "--set producer.override.bootstrap.servers=boot-a1.c2.kafka-serverless.eu-west-1.amazonaws.com:9098";

fn producer(settings: &[(&str, &str)]) -> Value {
    let all = [("security.protocol", "SASL_SSL")].iter().chain(settings);
    all.map(|(key, value)| (format!("producer.override.{key}"), *value)).collect()
}

#[test]
fn both_spellings_of_msk_iam_become_an_identity_in_the_brokers_region() {
    let own = producer(&[
        ("sasl.mechanism", "AWS_MSK_IAM"),
        (
            "sasl.jaas.config",
            r#"software.amazon.msk.auth.iam.IAMLoginModule required awsRoleArn="arn:aws:iam::1:role/x";"#,
        ),
        (
            "sasl.client.callback.handler.class",
            "software.amazon.msk.auth.iam.IAMClientCallbackHandler",
        ),
    ]);
    let handler = "software.amazon.msk.auth.iam.IAMOAuthBearerLoginCallbackHandler";
    let as_bearer = producer(&[
        ("sasl.mechanism", "OAUTHBEARER"),
        (
            "sasl.jaas.config",
            "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required;",
        ),
        ("sasl.login.callback.handler.class", handler),
        ("sasl.client.callback.handler.class", handler),
    ]);
    let sasl =
        |region| json!({"mechanism": "OAUTHBEARER", "identity": {"aws": {"region": region}}});
    for settings in [&own, &as_bearer] {
        let outcome = with(settings.clone(), BROKERS);
        assert_eq!(outcome.spec()["kafka"]["sasl"], sasl("eu-west-1"));
        assert_eq!(outcome.spec()["relay"]["serviceAccountName"], "orders-outbox-relay");
    }
    with(own.clone(), BROKERS).says(Disposition::Check, "a service account to make", "role/x");
    with(own.clone(), "").says(
        Disposition::Refused,
        "producer.override.sasl.mechanism",
        "aws.region",
    );
    assert_eq!(with(own, "--set aws.region=us-east-2").spec()["kafka"]["sasl"], sasl("us-east-2"));
}

#[test]
fn the_extensions_of_confluent_cloud_are_kept() {
    let jaas = "OAuthBearerLoginModule required clientId='shop' clientSecret='hunter2' \
        extension_logicalCluster='lkc-1' extension_identityPoolId='pool-1';";
    let settings = producer(&[
        ("sasl.mechanism", "OAUTHBEARER"),
        ("sasl.oauthbearer.token.endpoint.url", "https://login.example/token"),
        ("sasl.jaas.config", jaas),
    ]);
    assert_eq!(
        with(settings, "").spec()["kafka"]["sasl"]["oauth"]["extensions"],
        json!({"logicalCluster": "lkc-1", "identityPoolId": "pool-1"})
    );
}
