import java.io.IOException;
import java.net.HttpURLConnection;
import java.net.URI;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.Map;
import java.util.Set;
import javax.security.auth.callback.Callback;
import javax.security.auth.callback.UnsupportedCallbackException;
import javax.security.auth.login.AppConfigurationEntry;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerExtensionsValidatorCallback;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerToken;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerValidatorCallback;

/** Has serve.py check each token. The subject "confluent" must also send Confluent Cloud's two extensions. */
public final class TokenValidator implements AuthenticateCallbackHandler {
    private record Token(String value, String principalName, long lifetimeMs, Set<String> scope, Long startTimeMs)
            implements OAuthBearerToken {}

    private URI checker;

    @Override
    public void configure(Map<String, ?> settings, String mechanism, List<AppConfigurationEntry> jaas) {
        checker = URI.create((String) jaas.get(0).getOptions().get("checker"));
    }

    @Override
    public void handle(Callback[] callbacks) throws IOException, UnsupportedCallbackException {
        for (Callback callback : callbacks) {
            if (callback instanceof OAuthBearerValidatorCallback token) {
                validate(token);
            } else if (callback instanceof OAuthBearerExtensionsValidatorCallback extensions) {
                Map<String, String> wanted = Map.of("logicalCluster", "lkc-1", "identityPoolId", "pool-1");
                boolean mustSend = extensions.token().principalName().equals("confluent");
                if (mustSend && !extensions.inputExtensions().map().equals(wanted)) {
                    extensions.error("logicalCluster", "the extensions are missing or wrong");
                }
            } else {
                throw new UnsupportedCallbackException(callback);
            }
        }
    }

    private void validate(OAuthBearerValidatorCallback callback) throws IOException {
        HttpURLConnection request = (HttpURLConnection) checker.toURL().openConnection();
        request.setDoOutput(true);
        request.getOutputStream().write(callback.tokenValue().getBytes(StandardCharsets.UTF_8));
        if (request.getResponseCode() != 200) {
            callback.error("invalid_token", null, null);
            return;
        }
        String[] answer = new String(request.getInputStream().readAllBytes(), StandardCharsets.UTF_8).split(" ");
        callback.token(new Token(callback.tokenValue(), answer[0], Long.parseLong(answer[1]), Set.of(), null));
    }

    @Override
    public void close() {}
}
