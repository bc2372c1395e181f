package android.graphics;

/** Stands in for Android's class, with the methods that {@code Picture.fromBitmap} calls. */
public final class Bitmap {
    public enum Config { ARGB_8888, HARDWARE }

    private final int width;
    private final int[] colors;
    private final Config config;
    private boolean isRecycled;

    public Bitmap(int width, int[] colors, Config config) {
        this.width = width;
        this.colors = colors;
        this.config = config;
    }

    public int getWidth() {
        return width;
    }

    public int getHeight() {
        return colors.length / width;
    }

    public Config getConfig() {
        return config;
    }

    public Bitmap copy(Config config, boolean isMutable) {
        return new Bitmap(width, colors, config);
    }

    public void recycle() {
        isRecycled = true;
    }

    public void getPixels(int[] pixels, int offset, int stride, int x, int y, int columns, int rows) {
        if (isRecycled || config == Config.HARDWARE) {
            throw new IllegalStateException("recycled, or held by the GPU");
        }
        for (int row = 0; row < rows; row++) {
            System.arraycopy(colors, (y + row) * width + x, pixels, offset + row * stride, columns);
        }
    }
}
