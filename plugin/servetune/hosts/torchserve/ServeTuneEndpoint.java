package servetune;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;
import org.pytorch.serve.servingsdk.Context;
import org.pytorch.serve.servingsdk.ModelServerEndpoint;
import org.pytorch.serve.servingsdk.annotations.Endpoint;
import org.pytorch.serve.servingsdk.annotations.helpers.EndpointTypes;
import org.pytorch.serve.servingsdk.http.Request;
import org.pytorch.serve.servingsdk.http.Response;

/**
 * Hands each request under /servetune to Python, which prints a status code, a line break and JSON.
 *
 * <p>TorchServe checks the management token first, and calls this on a pool thread, so waiting
 * here does not hold up its event loop.
 */
@Endpoint(
        urlPattern = "servetune",
        endpointType = EndpointTypes.MANAGEMENT,
        description = "Status of, and operations on, self-tuning models")
public final class ServeTuneEndpoint extends ModelServerEndpoint {
    private static final int TIMEOUT_SECONDS = 120;
    // TorchServe's pool has no limit, and every request costs a process.
    private static final Semaphore RUNNING = new Semaphore(8);

    @Override
    public void doGet(Request request, Response response, Context context) throws IOException {
        relay("GET", request, response);
    }

    @Override
    public void doPost(Request request, Response response, Context context) throws IOException {
        relay("POST", request, response);
    }

    @Override
    public void doPut(Request request, Response response, Context context) throws IOException {
        relay("PUT", request, response);
    }

    @Override
    public void doDelete(Request request, Response response, Context context) throws IOException {
        relay("DELETE", request, response);
    }

    private static void relay(String method, Request request, Response response)
            throws IOException {
        if (!RUNNING.tryAcquire()) {
            fail(response, 429, "Too many ServeTune requests are running. Try again shortly.");
            return;
        }
        String printed;
        try {
            printed = runPython(method, request.getRequestURI());
        } catch (IOException error) {
            System.err.println("ServeTune endpoint: " + error);
            printed = "";
        } finally {
            RUNNING.release();
        }
        String[] lines = printed.split("\n", 2);
        if (lines.length == 2 && lines[0].matches("[2-5][0-9][0-9]") && lines[1].endsWith("\n")) {
            reply(response, Integer.parseInt(lines[0]), lines[1]);
        } else {
            fail(
                    response,
                    500,
                    "ServeTune's Python gave no answer; the server's output says why. "
                            + "If it has moved, run `servetune endpoint DIR` again and restart.");
        }
    }

    private static String runPython(String method, String uri) throws IOException {
        String python;
        try (InputStream recorded = ServeTuneEndpoint.class.getResourceAsStream("python")) {
            python = new String(recorded.readAllBytes(), UTF_8);
        }
        Process process =
                new ProcessBuilder(python, "-P", "-m", "servetune.control.endpoint", method, uri)
                        .redirectError(ProcessBuilder.Redirect.INHERIT)
                        .start();
        process.onExit()
                .orTimeout(TIMEOUT_SECONDS, TimeUnit.SECONDS)
                .exceptionally(late -> process.destroyForcibly());
        process.getOutputStream().close();
        try (InputStream output = process.getInputStream()) {
            return new String(output.readAllBytes(), UTF_8);
        }
    }

    private static void fail(Response response, int code, String message) throws IOException {
        reply(response, code, "{\"code\": " + code + ", \"message\": \"" + message + "\"}\n");
    }

    private static void reply(Response response, int code, String json) throws IOException {
        response.setStatus(code);
        response.setContentType("application/json");
        try (OutputStream body = response.getOutputStream()) {
            body.write(json.getBytes(UTF_8));
        }
    }
}
