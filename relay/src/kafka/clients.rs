//! Makes the clients of librdkafka, and keeps them supplied with the tokens of `kafka.sasl.identity`.

use outbox_identity::KafkaTokens;
use rdkafka::{
    ClientConfig, admin::AdminClient, client::Client, config::FromClientConfigAndContext,
    error::KafkaResult,
};

use super::context::ProducerContext;

pub(super) type Admin = AdminClient<ProducerContext>;

pub(super) struct Clients {
    pub settings: ClientConfig,
    pub tokens: Option<KafkaTokens>,
}

impl Clients {
    /// With an identity, the client connects only once it has been through [`give_token`].
    pub fn create<T: FromClientConfigAndContext<ProducerContext>>(
        &self,
        more_settings: &[(&str, &str)],
    ) -> KafkaResult<T> {
        let mut settings = self.settings.clone();
        for (key, value) in more_settings {
            settings.set(*key, *value);
        }
        settings.create_with_context(ProducerContext::new(self.tokens.clone()))
    }

    pub fn admin(&self, more_settings: &[(&str, &str)]) -> KafkaResult<Admin> {
        self.create(more_settings).inspect(|admin: &Admin| give_token(admin.inner()))
    }
}

/// Gives `client` the newest token, if the pipeline has an identity and that has a valid one.
pub(super) fn give_token(client: &Client<ProducerContext>) {
    let Some(Ok(token)) = client.context().tokens.as_ref().and_then(KafkaTokens::now) else {
        return;
    };
    let expires_at = token.expires_at.as_millisecond();
    if let Err(code) = outbox_oauthbearer::set_token(client, token.text.expose(), expires_at) {
        tracing::warn!("the Kafka client did not take the new token: {code}");
    }
}
