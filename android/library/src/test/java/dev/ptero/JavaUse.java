package dev.ptero;

import java.io.File;

/** The library as a Java app sees it. */
final class JavaUse {
    private JavaUse() {}

    static boolean downloads(String url, File folder) {
        try (Delivered<Model> delivered = new RemoteModel(url, folder).openBlocking(Model::load, progress -> true)) {
            return delivered.getUpdateFailure() == null;
        }
    }

    static String ask(File twin, String question) {
        File npu = new File(Device.fit("SM8650").fits() ? "model-SM8650.pte" : "none.pte");
        try (Model model = Model.loadNpuElseTwin(npu, twin, new LoadOptions().threads(2));
                Conversation chat = model.conversation()) {
            StringBuilder streamed = new StringBuilder();
            GenerationOptions options = new GenerationOptions().temperature(0).maxTokens(16);
            Answer answer = chat.send(question, options, token -> {
                streamed.append(token.getText());
                return true;
            });
            return answer.getText().contentEquals(streamed) ? answer.getText() : "";
        }
    }
}
