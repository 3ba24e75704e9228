"""Darknet's deltas as it works them out: slot by slot and truth by truth, in float64.

A box is centre x, centre y, width and height. `keys` are those of the layer in the cfg.
"""

import math

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def edges(box):
    x, y, w, h = box[:4]
    return x - w / 2, x + w / 2, y - h / 2, y + h / 2


def iou(first, second):
    (left, right, top, bottom), (left2, right2, top2, bottom2) = edges(first), edges(second)
    width = max(0, min(right, right2) - max(left, left2))
    shared = width * max(0, min(bottom, bottom2) - max(top, top2))
    return shared / (first[2] * first[3] + second[2] * second[3] - shared)


def size_iou(first, second, kind="iou"):
    plain = iou((0, 0, *first), (0, 0, *second))
    if kind == "giou":
        union = (np.prod(first) + np.prod(second)) / (1 + plain)
        return plain - 1 + union / np.maximum(first, second).prod()
    v = 4 / math.pi**2 * (math.atan2(*first) - math.atan2(*second)) ** 2
    return plain - v * v / (1 - plain + v + 1e-6) if kind == "ciou" else plain


def iou_gradient(box, truth, kind):
    (le, r, t, b), (L, R, T, B), (x, y, w, h), (X, Y, W, H) = edges(box), edges(truth), box, truth
    iw, ih, cw, ch = (
        *(min(r, R) - max(le, L), min(b, B) - max(t, T)),
        *(max(r, R) - min(le, L), max(b, B) - min(t, T)),
    )
    shared, hull, diagonal, apart = iw * ih, cw * ch, cw**2 + ch**2, (x - X) ** 2 + (y - Y) ** 2
    union = w * h + W * H - shared
    d_shared = np.array([-ih * (le > L), ih * (r < R), -iw * (t > T), iw * (b < B)])
    d_union = np.array([-h, h, -w, w]) - d_shared
    out = np.array([le < L, r > R, t < T, b > B], float)
    g = (union * d_shared - shared * d_union) / union**2
    if union <= 0 or (kind != "iou" and min(iw, ih) <= 0):
        g *= 0
    if kind == "giou":
        g += (hull * d_union - union * out * (-ch, ch, -cw, cw)) / hull**2
    g = np.array([g[0] + g[1], g[2] + g[3], g[1] - g[0], g[3] - g[2]])
    if kind in ("diou", "ciou"):
        for axis, offset, side, (low, high) in (0, X - x, cw, out[:2]), (1, Y - y, ch, out[2:]):
            g[axis] += 2 * (offset * diagonal - side * apart * (high - low)) / diagonal**2
            g[axis + 2] += side * apart * (high + low) / diagonal**2
    if kind == "ciou":
        angle = math.atan(W / H) - math.atan(w / h)
        v = 4 * angle**2 / math.pi**2
        g[2:] += np.multiply((h, -w), 8 * angle * v / math.pi**2 / (1 - shared / union + v + 1e-6))
    return g


def focal(p):
    return (1 - p) * (1 - p - 2 * p * math.log(p)) / 2


def yolo(raw, truths, anchors, mask, keys):
    """`raw` is one image's [anchors, channels, rows, columns]. `anchors` are shares of it."""
    get, grid = keys.get, np.array(raw.shape[:1:-1])
    k, stretch, smoothing = (
        get("obj_normalizer", 1),
        get("scale_x_y", 1),
        get("label_smooth_eps", 0),
    )
    is_new, is_smooth, counts = (
        get("new_coords"),
        get("objectness_smooth"),
        get("counters_per_class"),
    )
    most = get("max_delta", math.inf)
    q = np.minimum(max(counts) / np.array(counts), most) if counts else np.ones(raw.shape[1] - 5)
    u = raw.transpose(0, 2, 3, 1).astype(float)
    if not is_new:
        u[..., :2], u[..., 4:] = sigmoid(u[..., :2]), sigmoid(u[..., 4:])
    u[..., :2] = u[..., :2] * stretch - (stretch - 1) / 2
    delta, before = np.zeros_like(u), set()

    def box(slot):
        growth = 4 * u[slot][2:4] ** 2 if is_new else np.exp(u[slot][2:4])
        return *(slot[:0:-1] + u[slot][:2]) / grid, *growth * anchors[mask[slot[0]]]

    def assign(slot, truth):
        label, p, classes = int(truth[4]), u[slot][5:], delta[slot][5:]
        weight = q[label] * get("iou_normalizer", 0.75)
        if get("iou_loss", "mse") == "mse":
            growth = truth[2:4] / anchors[mask[slot[0]]]
            sides = np.sqrt(growth / 4) if is_new else np.log(growth)
            target = np.array([*truth[:2] * grid - slot[:0:-1], *sides])
            delta[slot][:4] += (2 - truth[2] * truth[3]) * (target - u[slot][:4]) * weight
        else:
            g = iou_gradient(box(slot), truth[:4], keys["iou_loss"])
            g[2:] *= 1 if is_new else np.exp(u[slot][2:4])
            delta[slot][:4] += np.clip(g * weight, -most, most)
        one_hot = np.arange(len(p)) == label
        if slot in before:
            classes[label] = q[label] * (1 - smoothing / 2 - p[label])
        elif get("focal_loss"):
            classes[:] = (one_hot - p) * focal(p[label])
        else:
            classes[:] = one_hot * (1 - smoothing) + smoothing / 2 - p
            classes[label] *= q[label] * get("cls_normalizer", 1) if counts else 1
        before.add(slot)

    for slot in np.ndindex(u.shape[:3]):
        o, ious = u[slot][4], [iou(box(slot), truth) for truth in truths]
        m, delta[slot][4] = max(ious, default=0), -k * o
        if m > get("ignore_thresh", 0.5) and u[slot][5:].max() > 0.25:
            delta[slot][4] = k * (m - o) if is_smooth else 0
        if m > get("truth_thresh", 1):
            assign(slot, best := truths[np.argmax(ious)])
            delta[slot][4], label = k * ((m * m if is_smooth else 1) - o), int(best[4])
            if is_smooth:
                delta[slot][5 + label] = q[label] * (m * m - u[slot][5 + label])
    for truth in truths:
        best = np.argmax([size_iou(anchor, truth[2:4]) for anchor in anchors])
        column, row = (truth[:2] * grid).astype(int).tolist()
        for own, number in enumerate(mask):
            overlap = size_iou(anchors[number], truth[2:4], get("iou_thresh_kind", "iou"))
            if number == best or overlap > get("iou_thresh", 1):
                assign(slot := (own, row, column), truth)
                if not is_smooth or delta[slot][4] == 0:
                    delta[slot][4] = q[int(truth[4])] * k * (1 - u[slot][4])
    if get("iou_thresh", 1) < 1:
        positive = np.maximum((delta[..., 5:] > 0).sum(-1), 1)
        delta[..., :4] /= np.where(delta[..., 4] != 0, positive, 1)[..., None]
    return delta.transpose(0, 3, 1, 2) * get("delta_normalizer", 1)


def region(raw, truths, anchors, is_early, keys):
    get, grid = keys.get, np.array(raw.shape[:1:-1])
    u = raw.transpose(0, 2, 3, 1).astype(float)
    u[..., [0, 1, 4]], powers = sigmoid(u[..., [0, 1, 4]]), np.exp(u[..., 5:])
    u[..., 5:] = powers / (powers.sum(-1, keepdims=True) if get("softmax") else 1 + powers)
    delta, classfix = np.zeros_like(u), get("classfix", 0)

    def box(slot):
        return *(slot[:0:-1] + u[slot][:2]) / grid, *np.exp(u[slot][2:4]) * anchors[slot[0]]

    def classes(slot, truth):
        p, label = u[slot][5:], int(truth[4])
        weight = get("class_scale", 1) * (focal(p[label]) if get("focal_loss") else 1)
        return ((np.arange(len(p)) == label) - p) * weight

    for slot in np.ndindex(u.shape[:3]):
        o, ious = u[slot][4], [iou(box(slot), truth) for truth in truths]
        m = max(ious, default=0)
        delta[slot][4] = get("noobject_scale", 1) * ((m if classfix == -1 else 0) - o)
        if classfix >= 0 and m > get("thresh", 0.5):
            delta[slot][4] = 0
            delta[slot][5:] = classes(slot, truths[np.argmax(ious)]) * (0, 1, o)[classfix]
        if is_early:
            delta[slot][:4] = 0.01 * ((0.5, 0.5, 0, 0) - u[slot][:4])
    for truth in truths:
        column, row = (truth[:2] * grid).astype(int).tolist()
        found = [box((number, row, column))[2:] for number in range(len(anchors))]
        best = np.argmax(
            [size_iou(x, truth[2:4]) for x in (anchors if get("bias_match") else found)]
        )
        slot = best, row, column
        target = *truth[:2] * grid - (column, row), *np.log(truth[2:4] / anchors[best])
        delta[slot][:4] = get("coord_scale", 1) * (target - u[slot][:4])
        sure = iou(box(slot), truth) if get("rescore") else 1
        delta[slot][4] = get("object_scale", 1) * (sure - u[slot][4])
        delta[slot][5:] = classes(slot, truth)
    delta[..., [0, 1, 4]] *= u[..., [0, 1, 4]] * (1 - u[..., [0, 1, 4]])
    return delta.transpose(0, 3, 1, 2)
